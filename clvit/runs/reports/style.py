"""What all figures share."""

import contextlib
import dataclasses
import math
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE_WIDTH = 7.0  # Inches: both columns of a paper.
_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a name is not mathematics.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3.
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.w_pad": 0.06,
    "savefig.bbox": "tight",  # Square panels can push their titles off a constrained layout.
    "savefig.dpi": 200,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers serve in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv"


@dataclasses.dataclass(frozen=True)
class Drawing:
    """A figure and its caption. `name` is the stem of its files."""

    name: str
    caption: str
    figure: Figure


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Applies the style to the figures that are made and saved inside."""
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def line_style(index: int) -> dict[str, Any]:
    """Returns the colour and the marker of the variant at `index`."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Returns a figure of `count` panels of this size in inches, at most `columns` to a row."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((columns * width, rows * height))
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def wrapped(text: str, width: int = 32) -> str:
    """Breaks a name into lines that fit a panel."""
    return textwrap.fill(text, width, max_lines=4, placeholder="…")
