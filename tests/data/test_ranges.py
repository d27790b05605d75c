import io

import imagecodecs
import numpy as np
import pytest
import tifffile

from clvit.data.images import bit_depth, pixel_ranges
from clvit.data.images.decoder import Decoding, from_memory
from clvit.errors import UserError

RGB = np.random.default_rng(0).integers(256, size=(12, 10, 3), dtype=np.uint8)
RGB[0, :2] = [[0], [255]]
GREY = RGB[..., :1]


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values.squeeze(), **options)
    return file.getvalue()


def pgm(values, top=65535):
    return f"P5 10 12 {top} ".encode() + values.astype(">u2").tobytes()


def planes(values):
    return tiff(values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")


def stored(picture, top, dtype):
    return (picture / 255 * top).astype(dtype)


@pytest.mark.parametrize(
    ("picture", "top", "dtype", "write"),
    [
        (GREY, 1023, "u2", imagecodecs.png_encode),
        (RGB, 4095, "u2", imagecodecs.png_encode),
        (GREY, 255, "u2", tiff),
        (GREY, 16383, ">u2", tiff),
        (RGB, 4095, "u2", lambda values: tiff(values, photometric="rgb", compression="lzw")),
        (RGB, 65535, "u2", planes),
        (GREY, 4095, "i4", tiff),
        (GREY, 1, "f4", tiff),
        (RGB, 1, "f8", lambda values: tiff(values, photometric="rgb")),
        (GREY, 65535, "u2", pgm),
        (GREY, 1023, "u2", pgm),
        (RGB, 1, "f4", np.asarray),
        (RGB, 1023, "u2", np.asarray),
    ],
)
def test_a_usual_depth_is_found_and_gives_the_8_bit_picture(picture, top, dtype, write):
    image = write(stored(picture, top, dtype))
    with pytest.raises(pixel_ranges.Unknown) as caught:
        from_memory(image, Decoding(16, pixel_ranges.MEASURE))
    assert pixel_ranges.evident(caught.value.extent, is_whole_set=True) == f"0:{top}"
    assert (from_memory(image, Decoding(16, f"0:{top}")) == picture).all()


@pytest.mark.parametrize(
    "values",
    [
        stored(GREY, 1_000_000, "i4"),
        stored(GREY, 3000, "u2"),
        stored(GREY, 2000, "u2") + 29_000,  # A thermal camera's hundredths of a kelvin.
        stored(GREY, 2000, "i2") - 1000,
        stored(GREY, 0.001, "f4"),
        np.append(np.arange(4095), 65535).astype("u2").reshape(64, 64, 1),  # One dead pixel.
    ],
)
def test_other_values_are_not_guessed_at(values):
    assert not pixel_ranges.evident(
        pixel_ranges.extent_of(bit_depth.Deep(values)), is_whole_set=True
    )


def test_one_image_alone_does_not_settle_12_bits():
    with pytest.raises(
        UserError, match=r"(?s)scan holds values from 0 to 4095.*--pixel-range=0:4095"
    ):
        from_memory(tiff(stored(GREY, 4095, "u2")), Decoding(16, pixel_ranges.AUTO), "scan")


@pytest.mark.parametrize("setting", [pixel_ranges.AUTO, "0:65535"])
def test_a_file_that_states_its_depth_is_believed(setting):
    assert (from_memory(pgm(stored(GREY, 1023, "u2"), 1023), Decoding(16, setting)) == GREY).all()


def test_a_range_clips_and_leaves_8_bit_images_alone():
    values = np.array([[-5000, -1000, 0, 1000, 5000, np.nan]])
    assert from_memory(values, Decoding(8, "-1000:1000"))[0, :, 0].tolist() == [
        0,
        0,
        127,
        255,
        255,
        0,
    ]
    assert (from_memory(RGB, Decoding(16, "0:4095")) == RGB).all()


def test_the_range_of_the_type_keeps_the_top_8_bits_and_is_warned(caplog, monkeypatch):
    monkeypatch.setattr(pixel_ranges, "_warned", set())
    values = stored(RGB, 4095, "u2")
    assert (from_memory(imagecodecs.png_encode(values), Decoding(16, "dtype")) == values >> 8).all()
    assert "nearly black" in caplog.text and "--pixel-range" in caplog.text


def test_a_tiff_of_many_bands_is_refused():
    file = tiff(np.ones((8, 8, 6), "u2"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match="6 bands"):
        from_memory(file, Decoding(8, "0:1"))


@pytest.mark.parametrize("text", ["4095", "5:5", "9:1", "0:inf", "0:nan", "a:b", "0:1:2"])
def test_a_bad_range_is_refused(text):
    with pytest.raises(UserError, match="Give LOW:HIGH"):
        pixel_ranges.as_text(text)
