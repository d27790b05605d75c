"""Figures of a protocol's numbers: curves, matrices and loss terms."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from clvit.runs.reports import style
from clvit.runs.reports.runs import Variant
from clvit.runs.reports.style import Drawing
from clvit.runs.reports.tables import paired

_Matrix = Float[np.ndarray, "tasks tasks"]
_MOST_ANNOTATED = 10
_TALLEST_BAR = 3.5  # Inches.


def comparisons(variants: Sequence[Variant], baseline: Variant | None) -> Iterator[Drawing]:
    """Draws the variants side by side. Matrices are compared with `baseline`, or the first."""
    has_bands = any(len(variant.runs) > 1 for variant in variants)
    bands = " Bands are one standard deviation over seeds." if has_bands else ""
    accuracy = _curves(variants, "accuracy", "Accuracy on the classes seen (%)")
    yield Drawing("accuracy", f"Accuracy after each task.{bands}", accuracy)
    if not (sequential := [variant for variant in variants if _num_tasks(variant) > 1]):
        return
    yield from _matrices(sequential, baseline if baseline in sequential else sequential[0])
    if all(sequential[0].values("task_confusion")):  # Domains have none.
        yield _confusion(sequential)
    if measured := [variant for variant in sequential if all(variant.values("attention_drift"))]:
        drift = _curves(measured, "attention_drift", "Attention drift (%)")
        caption = f"How far the attention on the first task's images has moved.{bands}"
        yield Drawing("drift", caption, drift)


def losses(variant: Variant) -> Iterator[Drawing]:
    """Draws each loss term of each phase, for the variant's first run."""
    run = variant.runs[0]
    logged = run.losses()
    series: dict[tuple[str, str], dict[int, list[tuple[int, float]]]] = {}
    for entry in logged:
        terms = sorted(entry.keys() - {"task", "phase", "step", "loss", "grad_norm"})
        for term in ("loss", *terms):
            by_task = series.setdefault((entry["phase"], term), collections.defaultdict(list))
            by_task[entry["task"]].append((entry["step"], entry[term]))
    if not series:
        return
    phases = [*dict.fromkeys(phase for phase, _ in series)]
    figure, panels = style.panels(len(series), 4, 1.75 if len(series) > 2 else 3, 1.4)
    for axes, (phase, term) in zip(
        panels, sorted(series, key=lambda key: phases.index(key[0])), strict=True
    ):
        colour = style.line_style(phases.index(phase))["color"]
        for task, points in series[phase, term].items():
            steps, values = np.transpose(points)
            marker = "." if len(points) == 1 else ""
            axes.plot(task + 0.5 + steps / steps[-1], values, marker=marker, color=colour, lw=0.8)
        axes.set(title=f"{phase}: {term}", xlim=(0.5, _num_tasks(variant) + 0.6))
        axes.xaxis.set_major_locator(_task_ticks(5))
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-5, 5))
    figure.supxlabel("Task", fontsize="medium")
    caption = f"Each phase's loss and its terms before weighting: {variant.label}, {run.name}."
    yield Drawing("losses", caption, figure)


def _num_tasks(variant: Variant) -> int:
    return len(variant.runs[0].results["tasks"])


def _task_ticks(most: int) -> MaxNLocator:
    return MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def _curves(variants: Sequence[Variant], key: str, label: str) -> Figure:
    labels = [style.wrapped(variant.label, 70) for variant in variants]
    legend_lines = sum(len(label.splitlines()) for label in labels)
    figure, (axes,) = style.panels(1, 1, 4.5, 2.7 + 0.17 * legend_lines)
    length, lines = max(map(_num_tasks, variants)), []
    for index, variant in enumerate(variants):
        values = np.array(variant.values(key))
        mean, tasks = values.mean(axis=0), np.arange(1, values.shape[1] + 1)
        look = style.line_style(index)
        if len(tasks) < length:  # Joint training has one score, on all the classes.
            lines.append(axes.axhline(mean[0], color=look["color"], linestyle="--"))
            continue
        lines += axes.plot(tasks, mean, markevery=max(1, length // 10), clip_on=False, **look)
        if len(values) > 1:
            spread = values.std(axis=0, ddof=1)
            axes.fill_between(
                tasks, mean - spread, mean + spread, color=look["color"], alpha=0.15, lw=0
            )
    axes.set(xlabel="Tasks learned", ylabel=label, ylim=(0, min(100, axes.get_ylim()[1]) or 1))
    axes.xaxis.set_major_locator(_task_ticks(10))
    axes.grid(axis="y", alpha=0.25)
    figure.legend(
        lines, labels, loc="outside lower center", ncols=3 if max(map(len, labels)) < 16 else 1
    )
    return figure


def _matrices(variants: Sequence[Variant], baseline: Variant) -> Iterator[Drawing]:
    axis_labels = {"xlabel": "Task scored", "ylabel": "After task"}
    shown = []
    for other in variants:
        if other is baseline or not (pairs := paired(baseline, other)):
            continue
        shown += [baseline, other]
        before, after = (
            _mean_matrix([run.results["accuracy_matrix"] for run in side])
            for side in zip(*pairs, strict=True)
        )
        figure, panels = style.panels(3, 3, style.PAGE_WIDTH / 3, 3)
        _heat_map(panels[0], before, baseline.label, "viridis", (0, 100))
        image = _heat_map(panels[1], after, other.label, "viridis", (0, 100))
        figure.colorbar(image, ax=panels[:2], label="Accuracy (%)", location="bottom", shrink=0.4)
        reach = max(float(np.nanmax(np.abs(after - before))), 1)
        image = _heat_map(panels[2], after - before, "Difference", "RdBu", (-reach, reach), "+z.0f")
        figure.colorbar(
            image, ax=panels[2], label="Points", location="bottom", shrink=0.85, aspect=20
        )
        for axes in panels:
            axes.set(xlabel=axis_labels["xlabel"])
        panels[0].set(**axis_labels)
        caption = (
            f"Accuracy on each task after each task, and {other.label} minus {baseline.label}. "
            f"The mean of {len(pairs)} paired seed(s)."
        )
        yield Drawing(f"matrices-{len(shown) // 2}", caption, figure)
    if alone := [variant for variant in variants if variant not in shown]:
        matrices = [_mean_matrix(variant.values("accuracy_matrix")) for variant in alone]
        figure = _side_by_side(alone, matrices, "Accuracy (%)", axis_labels)
        yield Drawing("matrices", "Accuracy on each task after each task.", figure)


def _confusion(variants: Sequence[Variant]) -> Drawing:
    counts = [np.sum(variant.values("task_confusion"), axis=0) for variant in variants]
    shares = [100 * matrix / matrix.sum(axis=1, keepdims=True) for matrix in counts]
    labels = {"xlabel": "Task of the answer", "ylabel": "Task of the image"}
    caption = (
        "Confusion between tasks at the end. A bright last column is a bias towards new classes."
    )
    return Drawing(
        "confusion", caption, _side_by_side(variants, shares, "Share of the row (%)", labels)
    )


def _side_by_side(
    variants: Sequence[Variant], matrices: Sequence[_Matrix], unit: str, labels: dict[str, Any]
) -> Figure:
    size = (3.3, 2.7) if len(variants) == 1 else (2.6, 2.5)
    figure, panels = style.panels(len(variants), 2 if len(variants) == 4 else 3, *size)
    for axes, variant, matrix in zip(panels, variants, matrices, strict=True):
        image = _heat_map(axes, matrix, variant.label, "viridis", (0, 100))
        axes.set(**labels)
    height = figure.get_figheight()
    figure.colorbar(image, ax=panels, label=unit, shrink=min(0.7, _TALLEST_BAR / height))
    return figure


def _mean_matrix(triangles: Sequence[Sequence[Sequence[float]]]) -> _Matrix:
    size = len(triangles[0])
    squares = [[[*row, *[np.nan] * (size - len(row))] for row in rows] for rows in triangles]
    return np.mean(squares, axis=0)


def _heat_map(
    axes: Axes,
    matrix: _Matrix,
    title: str,
    colours: str,
    limits: tuple[float, float],
    number: str = ".0f",
) -> AxesImage:
    size = len(matrix)
    extent = (0.5, size + 0.5, size + 0.5, 0.5)
    image = axes.imshow(matrix, colours, clim=limits, extent=extent, interpolation="nearest")
    axes.set_title(style.wrapped(title))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(_task_ticks(10 if size <= 10 else 5))
    if size <= _MOST_ANNOTATED:
        brightness = image.to_rgba(np.nan_to_num(matrix))[..., :3] @ (0.3, 0.59, 0.11)
        for row, column in np.argwhere(~np.isnan(matrix)):
            axes.text(
                column + 1,
                row + 1,
                f"{matrix[row, column]:{number}}".replace("+0", "0"),
                color="black" if brightness[row, column] > 0.5 else "white",
                fontsize=5.5 if size > 6 else 7,
                ha="center",
                va="center",
                in_layout=False,
            )
    return image
