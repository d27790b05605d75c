"""Pads decoded images of any size onto canvases of one size, so that devices can batch them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from clvit.data.examples import Examples, Indices, Pixels


def largest_side(size: int) -> int:
    """Returns the largest canvas side for a model's input size: 512 for an input of 224."""
    return max(64, size * 16 // 7)


def shrunk(pixels: Pixels, side: int) -> Pixels:
    """Scales an image down, if its longer side exceeds `side`."""
    height, width = pixels.shape[:2]
    if (scale := side / max(height, width)) >= 1:
        return pixels
    size = max(1, round(scale * width)), max(1, round(scale * height))
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def stacked(images: Sequence[Pixels], side: int, count: int = 0) -> dict[str, np.ndarray]:
    """Returns "canvas", with each image at the top left, and "shape", padded to `count` rows."""
    canvases = np.zeros((max(count, len(images)), side, side, 3), np.uint8)
    shapes = np.full((len(canvases), 2), side, np.int32)
    for index, image in enumerate(images):
        canvases[index, : image.shape[0], : image.shape[1]] = image
        shapes[index] = image.shape[:2]
    return {"canvas": canvases, "shape": shapes}


def load(examples: Examples, positions: Indices, size: int) -> dict[str, np.ndarray]:
    """Decodes the examples at `positions` onto the largest canvas, so batches have one shape."""
    side = largest_side(size)
    images = [shrunk(examples.read(position), side) for position in positions.tolist()]
    return stacked(images, side) | {"label": examples.labels[positions]}
