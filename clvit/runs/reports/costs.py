"""The league's figure: last accuracy against what a method stores and what its training costs."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from scipy import optimize

from clvit.runs.reports import style
from clvit.runs.reports.league import Division, Entry
from clvit.runs.reports.style import Drawing

_COSTS = {"stored_bytes": ("Stored (MB)", 1e6), "training_flops": ("Gradient steps (TFLOP)", 1e12)}
_INCHES_A_NAME = 0.16
_CAPTION = (
    "Last accuracy against cost. Bars are 95% intervals over seeds. A hollow point is beaten by a "
    "method that costs no more, and a triangle marks a cost of 0."
)


def drawing(divisions: Sequence[Division]) -> Drawing:
    """Draws a row of panels for each division. They share the accuracy axis and its labels."""
    heights = [1.1 + _INCHES_A_NAME * max(len(one.entries), 8) for one in divisions]
    figure = Figure((style.PAGE_WIDTH, sum(heights)))
    rows = figure.subfigures(len(divisions), squeeze=False, height_ratios=heights)[:, 0]
    for row, division in zip(rows, divisions, strict=True):
        row.suptitle(style.wrapped(division.title, 120), fontsize="medium")
        *panels, names = row.subplots(1, len(_COSTS) + 1, sharey=True, width_ratios=(3, 3, 2))
        for axes, (key, (label, unit)) in zip(panels, _COSTS.items(), strict=True):
            _scatter(axes, division.entries, key, unit)
            axes.set_xlabel(label)
        panels[0].set_ylabel("Last accuracy (%)")
        _name(names, division.entries)
    return Drawing("league", _CAPTION, figure)


def _scatter(axes: Axes, entries: Sequence[Entry], key: str, unit: float) -> None:
    costs = [(one, cost / unit) for one in entries if (cost := one.mean(key)) is not None]
    paid = [cost for _, cost in costs if cost] or [1]
    edge, cheapest = min(paid) / 2, np.inf
    for entry, cost in costs:  # The best come first.
        axes.axhline(entry.last, color="0.85", linewidth=0.5, zorder=0)
        axes.errorbar(
            cost or edge,
            entry.last,
            entry.seed_margin,
            marker="o" if cost else "<",
            color=style.line_style(0)["color"],
            markerfacecolor=None if cost < cheapest else "white",
            markersize=4.5,
            elinewidth=0.7,
        )
        cheapest = min(cheapest, cost)
    axes.set(xscale="log", xlim=(edge / 1.2, 2 * max(paid)))
    subs = (1, 2, 5) if max(paid) < 50 * edge else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=subs, numticks=6))  # More would overlap.
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _name(axes: Axes, entries: Sequence[Entry]) -> None:
    """Writes each name as near to its accuracy as the others leave room for."""
    low, high = axes.get_ylim()
    rising = entries[::-1]
    heights = _apart(np.array([one.last for one in rising]), low, high)
    for entry, height in zip(rising, heights, strict=True):
        axes.plot([0, 0.2], [entry.last, height], color="0.6", linewidth=0.5)
        axes.text(0.22, height, style.wrapped(entry.title, 40), va="center", fontsize=7)
    axes.set(xlim=(0, 1), ylim=(low, high))
    axes.set_axis_off()


def _apart(
    rising: Float[np.ndarray, " names"], low: float, high: float
) -> Float[np.ndarray, " names"]:
    """Returns the nearest label heights that keep a minimum gap, by isotonic regression."""
    gaps = (high - low) / max(len(rising) + 2, 12) * np.arange(len(rising))
    return optimize.isotonic_regression(rising - gaps).x.clip(low, high - gaps[-1]) + gaps
