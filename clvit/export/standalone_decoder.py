"""Turns an image file into the pixels that the model beside this file was made for.

clvit copies this file into each export, with that model's `SETTINGS`. It does not need clvit:

    pip install numpy pillow imagecodecs tifffile pi-heif

The last three are imported only for 16-bit PNG, for TIFF and for HEIC.
"""

import io
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

SETTINGS: dict[str, Any] = {}

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TURNS = {  # By EXIF's orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(file: str | os.PathLike[str] | bytes) -> np.ndarray:
    """Returns upright, opaque sRGB as uint8 [height, width, 3], given a path or a file's bytes.

    This is the input of model.onnx.
    """
    image, orientation, profile = _opened(
        file if isinstance(file, bytes) else Path(file).read_bytes()
    )
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    to_srgb = _to_srgb(profile, image.mode == "CMYK") if SETTINGS["colour_profiles"] else None
    image = _flattened(image, "CMYK" if to_srgb and image.mode == "CMYK" else "RGB")
    # A profile for grey does not apply to a picture in colour.
    if to_srgb and not (to_srgb.input_mode == "L" and np.ptp(np.asarray(image), axis=2).any()):
        image = to_srgb.apply(image.convert(to_srgb.input_mode))
    return np.asarray(image)


def read_square(file: str | os.PathLike[str] | bytes) -> np.ndarray:
    """Returns `read_image`, resized and cropped to uint8 [size, size, 3].

    This is the input of model.jaxexport.
    """
    image, size = Image.fromarray(read_image(file)), SETTINGS["size"]
    side = round(size / SETTINGS["crop"])
    if SETTINGS["stretch"]:
        image = image.resize((side, side), Image.Resampling.BILINEAR)
    margin = (side - size) // 2
    square = np.asarray(ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC))
    return square[margin : margin + size, margin : margin + size]


def _opened(content: bytes) -> tuple[Image.Image, int, bytes | None]:
    """Returns the image in 8 bits a channel, its orientation and its colour profile."""
    if content[:4] in _TIFF_MAGIC and (deep := _deep_tiff(content)):
        return deep
    if content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS:
        import pi_heif

        Image.init()  # Pillow's own formats go first: the plug-in would claim some AVIF files.
        pi_heif.register_heif_opener()
    image: Image.Image = Image.open(io.BytesIO(content))
    image.draft(None, (SETTINGS["short_side"],) * 2)  # Decodes a large JPEG at a smaller size.
    profile, shown = image.info.get("icc_profile"), image
    if content.startswith(b"\x89PNG") and content[24] == 16:
        import imagecodecs

        shown = _in_8_bits(imagecodecs.png_decode(content))
    elif image.mode.startswith(("I", "F")):
        # A PGM states its greatest value, which Pillow scales to 65535.
        tiles = getattr(image, "tile", ())
        top = next((tile.args[-1] for tile in tiles if tile.codec_name.startswith("ppm")), 65535)
        values = np.asarray(image)
        if top == 65535:
            shown = _in_8_bits(values)
        else:
            shown = _in_8_bits(np.rint(values * np.float32(top / 65535)).astype(np.int32), top)
    else:
        image.load()  # This turns a TIFF upright, and removes its orientation.
    try:
        return shown, int(image.getexif().get(ExifTags.Base.Orientation, 1)), profile
    except Exception:  # A viewer shows a picture with damaged metadata as it is stored.
        return shown, 1, profile


def _deep_tiff(content: bytes) -> tuple[Image.Image, int, bytes | None] | None:
    """Reads a grey or RGB TIFF of more than 8 bits a channel, of which Pillow opens few kinds."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page, kinds = file.pages.first, tifffile.PHOTOMETRIC
        is_grey_or_rgb = page.photometric in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB)
        if np.max(page.bitspersample) <= 8 or not is_grey_or_rgb:
            return None
        has_alpha = any(page.extrasamples[-1:])
        bands = 3 if page.photometric == kinds.RGB and not has_alpha else page.samplesperpixel
        if bands - has_alpha not in (1, 3):
            raise ValueError(f"The image has {bands} bands, and the model reads grey or RGB.")
        stored = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, 2)
        values = stored.reshape(*stored.shape[:2], -1)[..., :bands]
        top = 2**page.bitspersample - 1 if page.bitspersample < 8 * values.itemsize else None
        image = _in_8_bits(values, top, is_negative=page.photometric == kinds.MINISWHITE)
        return image, page.tags.valueof(ExifTags.Base.Orientation, 1), page.iccprofile


def _in_8_bits(
    values: np.ndarray, top: int | None = None, is_negative: bool = False
) -> Image.Image:
    """Scales a deep image. `top` is the value of white, if the file states one."""
    values = np.atleast_3d(values)
    colours, alpha = np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)
    low, high = _range_of(colours, top)
    levels = _levels(colours, low, high)
    if is_negative and SETTINGS["pixel_range"] != "dtype":
        levels = 255 - levels
    if alpha.size:
        opaque = next((one for one in sorted([1, 255, high]) if alpha.max() <= one), 65535)
        levels = np.dstack([levels, _levels(alpha, 0, opaque)])
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _range_of(colours: np.ndarray, top: int | None) -> tuple[float, float]:
    """Returns the values of black and white. The setting is "LOW:HIGH", "auto" or "dtype"."""
    setting, is_uint16 = SETTINGS["pixel_range"], colours.dtype.name == "uint16"
    if ":" in setting:
        low, high = map(float, setting.split(":"))
        return (0, top) if top and high > top else (low, high)
    if setting == "dtype" and (is_uint16 or not top):
        return 0, 65535 if is_uint16 else 255
    if top:
        return 0, top
    # The model has seen no deep image, so it takes only one whose values leave no doubt.
    rows, columns = (-(-side // 256) for side in colours.shape[:2])
    sample, is_float = colours[::rows, ::columns], colours.dtype.kind == "f"
    finite = sample[np.isfinite(sample)] if np.isfinite(sample).any() else np.zeros(1)
    for white, least, applies in ((1, 0, is_float), (255, 16, not is_uint16), (65535, 16384, True)):
        slack = 0.05 * white * is_float
        if applies and -slack <= finite.min() and least <= finite.max() <= white + slack:
            return 0, white
    raise ValueError(
        f"The image holds values from {finite.min()} to {finite.max()}, and does not say which are "
        'black and white. Set "pixel_range" in the SETTINGS of decode.py, such as to "0:4095".'
    )


def _levels(values: np.ndarray, low: float, high: float) -> np.ndarray:
    step = (high - low + (high - low >= 255)) / 256  # 0:4095 drops exactly the low 4 bits.
    scaled = (values.astype(float).clip(low, high) - low) / step
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)


def _flattened(image: Image.Image, mode: str) -> Image.Image:
    """Returns the image opaque, and reduced to at most the model's `short_side`."""
    shortest = min(image.size)
    width, height = (
        round(side / shortest * min(shortest, SETTINGS["short_side"])) for side in image.size
    )

    def on(background: str) -> Image.Image:
        shown = image
        if image.has_transparency_data:
            behind = Image.new("RGBA", image.size, background)
            shown = Image.alpha_composite(behind, image.convert("RGBA"))
        narrowed = shown.convert(mode).resize((width, image.height), Image.Resampling.BICUBIC)
        return narrowed.resize((width, height), Image.Resampling.BICUBIC)

    def contrast(shown: Image.Image) -> float:
        return float(np.asarray(shown).std(axis=(0, 1)).max())

    if SETTINGS["background"] != "contrast":
        return on(SETTINGS["background"])
    on_white = on("white")
    if not image.has_transparency_data or contrast(on_white) > 16:
        return on_white
    on_black = on("black")  # For a picture that would all but vanish on white.
    return on_black if contrast(on_black) > 5 * contrast(on_white) + 1 else on_white


def _to_srgb(profile: bytes | None, is_cmyk: bool) -> ImageCms.ImageCmsTransform | None:
    """Returns the conversion, or None if the profile is missing, damaged or all but sRGB."""
    if not profile:
        return None
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[own.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ImageCms.PyCMSError):
        return None
    if is_cmyk or mode == "CMYK":
        return transform if is_cmyk and mode == "CMYK" else None
    cube = np.array([[*itertools.product(range(0, 256, 51), repeat=3)]], np.uint8)
    samples = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(samples), int) - np.asarray(samples.convert("RGB"), int)
    return transform if abs(change).max() > 2 else None
