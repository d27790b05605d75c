"""RandAugment, with the strengths of DyTox's recipe."""

import random
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageEnhance, ImageOps

# An operation takes a strength in [-1, 1]. Those without a direction ignore its sign.
Operation = Callable[[Image.Image, float], Image.Image]

FILL = (124, 116, 104)  # ImageNet's mean colour.
_WARP: dict[str, Any] = {"resample": Image.Resampling.BICUBIC, "fillcolor": FILL}


def _affine(
    image: Image.Image, shear: tuple[float, float] = (0, 0), shift: tuple[float, float] = (0, 0)
) -> Image.Image:
    matrix = (1, shear[0], shift[0] * image.width, shear[1], 1, shift[1] * image.height)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, **_WARP)


def _keep_bits(image: Image.Image, bits: int) -> Image.Image:
    # `ImageOps.posterize` refuses the 0 bits that full strength asks for.
    return image.point(3 * [value >> (8 - bits) << (8 - bits) for value in range(256)])


def _solarize_add(image: Image.Image, strength: float) -> Image.Image:
    added = int(110 * abs(strength))
    return image.point(3 * [*range(added, added + 128), *range(128, 256)])


def _enhance(enhancer: Callable[[Image.Image], Any]) -> Operation:
    return lambda image, strength: enhancer(image).enhance(1 + 0.9 * strength)


OPERATIONS: dict[str, Operation] = {
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "invert": lambda image, _: ImageOps.invert(image),
    "rotate": lambda image, v: image.rotate(30 * v, **_WARP),
    "posterize": lambda image, v: _keep_bits(image, 4 - int(4 * abs(v))),
    "solarize": lambda image, v: ImageOps.solarize(image, 256 - int(256 * abs(v))),
    "solarize_add": _solarize_add,
    "color": _enhance(ImageEnhance.Color),
    "contrast": _enhance(ImageEnhance.Contrast),
    "brightness": _enhance(ImageEnhance.Brightness),
    "sharpness": _enhance(ImageEnhance.Sharpness),
    "shear_x": lambda image, v: _affine(image, shear=(0.3 * v, 0)),
    "shear_y": lambda image, v: _affine(image, shear=(0, 0.3 * v)),
    "translate_x": lambda image, v: _affine(image, shift=(0.45 * v, 0)),
    "translate_y": lambda image, v: _affine(image, shift=(0, 0.45 * v)),
}


def rand_augment(image: Image.Image, rng: random.Random, magnitude: float) -> Image.Image:
    """Draws two operations and applies each with probability ½, near `magnitude` out of 10."""
    for operation in rng.choices(list(OPERATIONS.values()), k=2):
        if rng.random() < 0.5:
            strength = min(max(rng.gauss(magnitude, 0.5), 0), 10) / 10
            image = operation(image, rng.choice((-strength, strength)))
    return image
