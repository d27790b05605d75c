"""Figures of attention on real images, from the maps that a run kept."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from clvit.runs.reports import style
from clvit.runs.reports.runs import Variant
from clvit.runs.reports.style import Drawing

_Maps = Float[np.ndarray, "images patches"]
_MOST_TASKS = 5


def pictures(variant: Variant) -> Iterator[Drawing]:
    """Draws whatever the variant's first run kept."""
    run = variant.runs[0]
    if not (path := run.beside("attention.npz")):
        return
    with np.load(io.BytesIO(path.read_bytes())) as file:
        kept = dict(file)
    names = [name for task in run.results["tasks"] for name in task]
    source = f"{variant.label}, {run.name}"

    def drawn(group: str, rows: Mapping[str, _Maps], changes: Mapping[str, _Maps]) -> Figure:
        titles = [names[label] for label in kept[f"{group}/labels"]]
        return _gallery(kept[f"{group}/images"], titles, rows, changes)

    if "phases/images" in kept:
        snapshot, teacher, student = (
            kept[f"phases/{name}"] for name in ("snapshot", "hippocampal", "consolidated")
        )
        rows = {
            "Snapshot": snapshot,
            "Hippocampal teacher": teacher,
            "Consolidated student": student,
        }
        changes = {
            "Teacher minus snapshot": teacher - snapshot,
            "Student minus snapshot": student - snapshot,
        }
        caption = f"The class token's attention in HC2D's phases of the last task: {source}."
        yield Drawing("phases", caption, drawn("phases", rows, changes))
    if "drift/images" in kept:
        by_task = kept["drift/by_task"]
        by_task = by_task / by_task.sum(axis=-1, keepdims=True)
        tasks = np.linspace(0, len(by_task) - 1, min(len(by_task), _MOST_TASKS)).round().astype(int)
        rows = {f"After task {task + 1}": by_task[task] for task in tasks}
        changes = {"Last minus first": by_task[-1] - by_task[0]} if len(by_task) > 1 else {}
        caption = f"Attention rollout on images of the first task: {source}."
        yield Drawing("attention", caption, drawn("drift", rows, changes))
    if "masks" in kept:
        caption = f"ARCL's mean mask in each layer after the last task: {source}."
        yield Drawing("masks", caption, _masks(kept["masks"]))


def overlay(
    axes: Axes,
    image: UInt8[np.ndarray, "side side 3"],
    attention: Float[np.ndarray, " patches"],
    peak: float,
) -> AxesImage:
    """Lays attention over a grey copy of the image, with `peak` as the brightest colour."""
    axes.imshow(image.mean(axis=-1), "gray", vmin=0, vmax=255, extent=(0, 1, 0, 1))
    return axes.imshow(
        _square(attention / peak),
        "inferno",
        clim=(0, 1),
        alpha=0.7,
        extent=(0, 1, 0, 1),
        interpolation="bilinear",
    )


def bare(axes: Axes) -> None:
    """Removes a panel's ticks and frame."""
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def _gallery(
    images: UInt8[np.ndarray, "images side side 3"],
    titles: Sequence[str],
    rows: Mapping[str, _Maps],
    changes: Mapping[str, _Maps],
) -> Figure:
    headings = ["Image", *rows, *changes]
    figure = Figure((0.95 * len(images) + 1.3, 0.95 * len(headings) + 0.3))
    grid = figure.subplots(len(headings), len(images), squeeze=False)
    peaks = np.max([*rows.values()], axis=(0, 2))  # One scale down each column.
    reach = max((100 * np.abs(change).max() for change in changes.values()), default=0) or 1
    for column, (top, *below) in enumerate(grid.T):
        top.imshow(images[column])
        top.set_title(style.wrapped(titles[column], 14))
        for axes, maps in zip(below, rows.values(), strict=False):
            heat = overlay(axes, images[column], maps[column], peaks[column])
        for axes, maps in zip(below[len(rows) :], changes.values(), strict=True):
            change = axes.imshow(_square(100 * maps[column]), "RdBu_r", clim=(-reach, reach))
    for axes in grid.flat:
        bare(axes)
    for axes, heading in zip(grid[:, 0], headings, strict=True):
        axes.set_ylabel(style.wrapped(heading, 13))
    beside = grid[1 : 1 + len(rows)]
    figure.colorbar(heat, ax=beside, label="Share of the peak", aspect=10 * len(rows))
    if changes:
        figure.colorbar(change, ax=grid[1 + len(rows) :], label="Points", aspect=10 * len(changes))
    return figure


def _masks(masks: Float[np.ndarray, "layers *heads tokens"]) -> Figure:
    patches = math.isqrt(masks.shape[-1]) ** 2  # They follow any class token and registers.
    by_layer = masks.reshape(len(masks), -1, masks.shape[-1]).mean(axis=1)[:, -patches:]
    figure, panels = style.panels(len(by_layer), 6, 1.15 if len(by_layer) > 4 else 1.8, 1.35)
    for layer, (axes, mask) in enumerate(zip(panels, by_layer, strict=True)):
        image = axes.imshow(_square(mask), "cividis", clim=(0, by_layer.max() or 1))
        axes.set_title(f"Layer {layer + 1}\nmean {mask.mean():.2f}")
        bare(axes)
    figure.colorbar(image, ax=panels, label="Gradient let through", shrink=0.8)
    return figure


def _square(patches: Float[np.ndarray, " patches"]) -> Float[np.ndarray, "side side"]:
    return patches.reshape(math.isqrt(len(patches)), -1)
