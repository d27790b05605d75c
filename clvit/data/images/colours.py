"""Converts colours from an image's own ICC profile to sRGB, as a viewer does."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # By the profile's colour space.


@functools.lru_cache(maxsize=32)
def to_srgb(profile: bytes | None, is_cmyk: bool) -> ImageCms.ImageCmsTransform | None:
    """Returns the conversion, or None if it changes nothing or the profile is of no use."""
    if not profile:
        return None
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODES[own.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ImageCms.PyCMSError):  # Viewers pass over a damaged profile too.
        return None
    if is_cmyk != (mode == "CMYK"):
        return None
    return transform if is_cmyk or _changes_colours(transform) else None


def converted(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    """Applies a conversion. An image in colour is left alone by a profile for grey."""
    if transform.input_mode == "L" and np.ptp(np.asarray(image), axis=2).any():
        return image
    return transform.apply(image.convert(transform.input_mode))


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """The many profiles of sRGB itself differ by rounding, which is not worth a changed pixel."""
    cube = np.array([[*itertools.product(range(0, 256, 51), repeat=3)]], np.uint8)
    samples = Image.fromarray(cube).convert(transform.input_mode)
    before, after = (
        np.asarray(own, int) for own in (samples.convert("RGB"), transform.apply(samples))
    )
    return bool(np.abs(after - before).max() > 2)
