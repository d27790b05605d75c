"""Resizes and crops an image to the model's input size, with augmentation for training."""

import dataclasses
import math
import random

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from clvit.data.augment import autoaugment, randaugment
from clvit.data.examples import Pixels

_BICUBIC = Image.Resampling.BICUBIC


@dataclasses.dataclass(frozen=True)
class Transform:
    """The model's input size and the `augment` settings of a config."""

    size: int
    crop: str
    padding: int
    flip: bool
    policy: str
    magnitude: float
    eval_crop: float
    eval_stretch: bool = False
    on_device: bool = False
    least_area: float = 0.08
    brightness: float = 0.0

    def plain(self, pixels: Pixels) -> Pixels:
        """Scales the short side, or stretches both, to `size / eval_crop`, and keeps the centre."""
        side = round(self.size / self.eval_crop)
        margin = (side - self.size) // 2
        if self.eval_stretch:
            pixels = np.asarray(
                Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)
            )
        return _square(pixels, side)[margin : margin + self.size, margin : margin + self.size]

    def augmented(self, pixels: Pixels, seed: int) -> Pixels:
        """Crops, flips and applies the policy. The result depends on the image and `seed` alone."""
        rng = random.Random(seed)
        if self.policy in autoaugment.POLICIES:  # ARCL applies its policy before the crop.
            pixels = np.asarray(autoaugment.auto_augment(Image.fromarray(pixels), rng, self.policy))
        if self.crop == "resized":
            pixels = _resized_crop(pixels, self.size, self.least_area, rng)
        else:
            pixels = _padded_crop(_square(pixels, self.size), self.padding, rng)
        if self.flip and rng.random() < 0.5:
            pixels = pixels[:, ::-1]
        if self.policy == "randaugment":
            image = randaugment.rand_augment(Image.fromarray(pixels), rng, self.magnitude)
            pixels = np.asarray(image)
        if self.brightness:
            factor = 1 + self.brightness * rng.uniform(-1, 1)
            pixels = np.asarray(ImageEnhance.Brightness(Image.fromarray(pixels)).enhance(factor))
        return pixels

    @property
    def is_plain(self) -> bool:
        """Whether `augmented` gives what `plain` does."""
        is_whole = self.crop == "padded" and not self.padding and self.eval_crop == 1
        changes = self.eval_stretch or self.flip or self.brightness or self.policy != "none"
        return is_whole and not changes


def _square(pixels: Pixels, side: int) -> Pixels:
    if pixels.shape[:2] == (side, side):
        return pixels
    return np.asarray(ImageOps.fit(Image.fromarray(pixels), (side, side), _BICUBIC))


def _padded_crop(pixels: Pixels, padding: int, rng: random.Random) -> Pixels:
    size = len(pixels)
    padded = np.zeros((size + 2 * padding, size + 2 * padding, 3), np.uint8)
    padded[padding : padding + size, padding : padding + size] = pixels
    top, left = rng.randint(0, 2 * padding), rng.randint(0, 2 * padding)
    return padded[top : top + size, left : left + size]


def _resized_crop(pixels: Pixels, size: int, least_area: float, rng: random.Random) -> Pixels:
    """Crops a random box with an aspect ratio of 3/4 to 4/3, or the centre if ten tries fail."""
    full_height, full_width = pixels.shape[:2]
    for _ in range(10):
        area = full_height * full_width * rng.uniform(least_area, 1)
        aspect = (4 / 3) ** rng.uniform(-1, 1)
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= full_height and 0 < width <= full_width:
            top, left = rng.randint(0, full_height - height), rng.randint(0, full_width - width)
            crop = pixels[top : top + height, left : left + width]
            return np.asarray(Image.fromarray(crop).resize((size, size), _BICUBIC))
    return _square(pixels, size)
