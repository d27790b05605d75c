"""Decides which values of a deep image are black and white, and scales it to 8 bits.

A file does not say that its 16 bits hold 10, nor what its floats mean. Scaling each image by its
own extremes would erase how bright it is, so one range serves all deep images of a model. It is
written as `pixels.range` is: "LOW:HIGH", `AUTO` or `BY_TYPE`.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

from clvit.data.images.bit_depth import Deep, Values
from clvit.errors import UserError

log = logging.getLogger(__name__)

Range = tuple[float, float]

AUTO = "auto"  # No range is known yet, so only an image that leaves no doubt is read.
BY_TYPE = "dtype"  # The range of the file's type: 0:65535 for uint16, and otherwise 0:255.
MEASURE = "measure"  # Reads no deep image, so that `Unknown` tells each one's extent.

_MOST_SAMPLED = 256  # Rows, and columns, of an image that is measured.
_FAINT = 1 / 16  # Values that span less of a range give fewer than 16 levels of grey.
_warned: set[tuple[Range, bool]] = set()  # A whole set may be amiss, and is read in every epoch.


@dataclasses.dataclass(frozen=True)
class Extent:
    """The values that some images hold.

    Attributes:
        low: The least.
        high: The greatest.
        bulk: The least and the greatest but for a few, such as a sensor's dead pixels.
        is_float: Whether they are stored as floats.
        is_uint16: Whether they are stored in 16 bits.
    """

    low: float
    high: float
    bulk: Range
    is_float: bool
    is_uint16: bool

    def __str__(self) -> str:
        return f"values from {self.low:.7g} to {self.high:.7g}"


class Unknown(UserError):
    """A deep image whose range cannot be told."""

    def __init__(self, name: str, extent: Extent):
        super().__init__(name, extent)
        self.name, self.extent = name, extent

    def __str__(self) -> str:
        return (
            f"{self.name} holds {self.extent}, and does not say which are black and white.\n"
            f"Say so with --pixel-range=LOW:HIGH (pixel_range= in Python), such as "
            f"--pixel-range={suggested(self.extent)}."
        )


def parse(text: str) -> Range | None:
    """Returns the range that "LOW:HIGH" states, or None if `text` is anything else."""
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        return None
    return (low, high) if -math.inf < low < high < math.inf else None


def as_text(bounds: str | Sequence[float]) -> str:
    """Checks a range that a user gave, as text or as a pair, and spells it in one way."""
    text = bounds if isinstance(bounds, str) else ":".join(map(str, np.ravel(bounds)))
    if not (parsed := parse(text)):
        raise UserError(f"The pixel range {text} will not do. Give LOW:HIGH, such as 0:4095.")
    return ":".join(f"{bound:.12g}" for bound in parsed)


def extent_of(image: Deep) -> Extent:
    """Measures an image on a grid of its pixels."""
    rows, columns = (-(-side // _MOST_SAMPLED) for side in image.values.shape[:2])
    sample = image.colours[::rows, ::columns].astype(float)
    finite = sample[np.isfinite(sample)]
    low, *bulk, high = np.quantile(finite if finite.size else 0.0, [0, 0.001, 0.999, 1]).tolist()
    kind = image.values.dtype
    return Extent(low, high, (bulk[0], bulk[1]), kind.kind == "f", kind.name == "uint16")


def joined(extents: Sequence[Extent]) -> Extent:
    """Returns the extent of all these images together."""
    return Extent(
        min(own.low for own in extents),
        max(own.high for own in extents),
        (min(own.bulk[0] for own in extents), max(own.bulk[1] for own in extents)),
        all(own.is_float for own in extents),
        all(own.is_uint16 for own in extents),
    )


def of_type(extent: Extent) -> Range:
    """Returns the range that `BY_TYPE` stands for."""
    return 0, 65535 if extent.is_uint16 else 255


def evident(extent: Extent, is_whole_set: bool) -> str | None:
    """Returns the range that the values leave no doubt of, if there is one.

    A set that all but reaches 1023 has 10 bits. One such image might be a dark one of 12.
    """
    least_highs: dict[int, float] = {255: 230 if extent.is_uint16 else 16, 65535: 16384}
    if extent.is_float:
        least_highs = {1: 0} | least_highs
    if is_whole_set:
        least_highs |= {2**bits - 1: 0.9 * 2**bits for bits in (10, 12, 14)}
    elif extent.is_uint16:
        del least_highs[255]
    for top, least in least_highs.items():
        slack = 0.05 * top if extent.is_float else 0  # Resampling overshoots a little.
        if -slack <= extent.low and least <= extent.high <= top + slack:
            is_faint = is_whole_set and 0 < extent.bulk[1] - extent.bulk[0] < _FAINT * top
            return None if is_faint else f"0:{top}"
    return None


def suggested(extent: Extent) -> str:
    """Returns a range that would show these values, as an example for the user."""
    low, high = extent.bulk
    if not extent.is_float and 0 <= low < high / 2 and high < 2**16:
        return f"0:{2 ** int(high).bit_length() - 1}"
    return f"{low:.7g}:{high if high > low else low + 1:.7g}"


def scaled(image: Deep, setting: str, name: str) -> UInt8[np.ndarray, "height width channels"]:
    """Scales an image to 8 bits as `setting` says. What lies outside the range is clipped."""
    low, high = _range_for(image, setting, name)
    levels = _levels(image.colours, low, high)
    if image.is_negative and setting != BY_TYPE:
        levels = 255 - levels
    if (alpha := image.values[..., levels.shape[2] :]).size:
        opaque = next((top for top in sorted([1, 255, high]) if alpha.max() <= top), 65535)
        levels = np.dstack([levels, _levels(alpha, 0, opaque)])
    return levels


def _range_for(image: Deep, setting: str, name: str) -> Range:
    extent, stated = extent_of(image), parse(setting)
    if setting == BY_TYPE and (extent.is_uint16 or not image.top):
        stated = of_type(extent)
    elif image.top and not (stated and stated[1] <= image.top):
        return 0, image.top
    if not stated and setting == AUTO:
        stated = parse(evident(extent, is_whole_set=False) or "")
    if not stated:
        raise Unknown(name, extent)
    _warn_of_misfit(image, extent, stated, name)
    return stated


def _warn_of_misfit(image: Deep, extent: Extent, bounds: Range, name: str) -> None:
    low, high = bounds
    is_dark = extent.low < extent.high <= low + _FAINT * (high - low)
    is_bright = np.mean(image.colours[::8, ::8] > high) > 0.5
    if (is_dark or is_bright) and (bounds, is_dark) not in _warned:
        _warned.add((bounds, is_dark))
        log.warning(
            "%s holds %s, so the range %s makes it %s. Other such images are not named. If that "
            "range is wrong, set it with --pixel-range=LOW:HIGH, or in a run with pixels.range.",
            name,
            extent,
            as_text(bounds),
            "nearly black" if is_dark else "mostly white",
        )


def _levels(values: Values, low: float, high: float) -> UInt8[np.ndarray, "height width channels"]:
    # A wide range counts whole values, so 0:4095 has 4096, and drops exactly the low 4 bits.
    step = (high - low + (high - low >= 255)) / 256
    levels = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), 256):  # As floats, a whole large image would fill the memory.
        rows = values[top : top + 256].astype(float).clip(low, high)
        levels[top : top + 256] = np.nan_to_num((rows - low) / step).clip(0, 255)
    return levels
