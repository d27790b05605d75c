"""The picture of an explanation."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from clvit.data.examples import Pixels
from clvit.review.evidence import Patches
from clvit.runs.reports import pictures, style


def draw(
    name: str,
    answer: str,
    pixels: Pixels,
    evidence: Patches,
    attention: Patches,
    nearest: Mapping[str, Pixels | None],
) -> bytes:
    """Returns a PNG of the image, its two maps, and below them the `nearest` by their titles."""
    with style.drawing():
        figure, panels = style.panels(3 + len(nearest), 3, 2.2, 2.55)
        panels[0].imshow(pixels)
        _overlay(panels[1], pixels, evidence)
        # A few patches take most of a ViT's attention, and would leave all the others dark.
        pictures.overlay(panels[2], pixels, attention.ravel(), float(np.quantile(attention, 0.98)))
        for axes, image in zip(panels[3:], nearest.values(), strict=True):
            axes.imshow(np.full_like(pixels, 235) if image is None else image, extent=(0, 1, 0, 1))
            if image is None:
                axes.text(0.5, 0.5, "Moved or changed\nsince it was learned", ha="center")
        titles = [name, f"{answer}\nRed spoke for it, blue against", "Where the model looked"]
        for axes, title in zip(panels, [*titles, *nearest], strict=True):
            lines = title.encode(errors="replace").decode().splitlines()
            axes.set_title("\n".join(map(style.wrapped, lines)))
            pictures.bare(axes)
        figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": "clvit"})
    return png.getvalue()


def _overlay(axes: Axes, pixels: Pixels, evidence: Patches) -> None:
    """Tints a pale copy of the image, the more strongly the more a patch weighed."""
    shares = (evidence / (np.quantile(np.abs(evidence), 0.98) or 1)).clip(-1, 1)
    colours = np.where(shares[..., None] > 0, (0.85, 0.1, 0.05), (0.0, 0.35, 0.85))
    axes.imshow(pixels.mean(axis=-1), "gray", vmin=-130, vmax=255, extent=(0, 1, 0, 1))
    axes.imshow(np.dstack([colours, 0.8 * np.abs(shares)]), extent=(0, 1, 0, 1))
