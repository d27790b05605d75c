import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from clvit.data.images import Decoding, decode
from clvit.errors import UserError
from tests.helpers import shared_data


def through_png(image, short_side=64):
    file = io.BytesIO()
    image.save(file, "png")
    return decode(file, Decoding(short_side), "test image")


def test_palette_16_bit_and_alpha():
    palette = Image.new("P", (2, 2))
    palette.putpalette([200, 10, 50])
    assert through_png(palette)[0, 0].tolist() == [200, 10, 50]
    assert (
        through_png(Image.fromarray(np.full((2, 2), 0x8000, np.uint16)))[0, 0].tolist() == [128] * 3
    )
    assert through_png(Image.new("RGBA", (2, 2), (255, 0, 0, 51)))[0, 0].tolist() == [255, 204, 204]


def test_large_images_are_reduced_and_keep_their_shape():
    assert through_png(Image.new("RGB", (300, 100)), short_side=20).shape == (20, 60, 3)


def test_a_broken_file_is_named():
    with pytest.raises(UserError, match=r"Cannot decode cat\.png"):
        decode(io.BytesIO(b"\x89PNG but not really"), Decoding(8), "cat.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [20_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    header = io.BytesIO(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(UserError, match="more than 300,000,000 pixels"):
        decode(header, Decoding(8), "huge")


def test_a_200_megapixel_photograph_is_decoded_small(monkeypatch):
    Image.new("L", (16_384, 12_288), 77).save(file := io.BytesIO(), "jpeg")
    sizes, transpose = [], ImageOps.exif_transpose
    monkeypatch.setattr(
        ImageOps, "exif_transpose", lambda image: sizes.append(image.size) or transpose(image)
    )
    assert decode(file, Decoding(48), "photo").shape == (48, 64, 3) and sizes == [(2048, 1536)]


def test_every_awkward_file_decodes():
    paths = [path for path in shared_data("awkward").iterdir() if path.suffix != ".txt"]
    assert len(paths) > 25
    for path in paths:
        pixels = decode(path, Decoding(64), path.name)
        assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,)), path


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        *((f"Landscape_{turn}.jpg", "Landscape_1.jpg") for turn in (3, 5, 6, 8)),
        ("video-001.cmyk.jpeg", "video-001.cmyk.png"),
        ("video-001.gif", "png_named.JPEG"),
    ],
)
def test_awkward_files_show_the_same_picture(name, reference):
    ours, theirs = (
        decode(shared_data("awkward") / file, Decoding(64), file) for file in (name, reference)
    )
    assert np.abs(ours.astype(int) - theirs).mean() < 4
