import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from clvit.data.images import decoder, flattening
from clvit.data.images.decoder import Decoding, decode, from_memory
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
    sizes, flattened = [], decoder.flattened
    monkeypatch.setattr(
        decoder,
        "flattened",
        lambda image, *rest: sizes.append(image.size) or flattened(image, *rest),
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


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(width, height, channels=3, seed=0):
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(256, size=(height, width, channels), dtype=np.uint8))


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_give_what_pillow_gives_for_the_whole(monkeypatch, orientation):
    monkeypatch.setattr(flattening, "_STRIP_PIXELS", 500)
    width, height = np.random.default_rng(orientation).integers(30, 90, 2).tolist()
    file = saved(noise(width, height, 4), "png", exif=turned(orientation))
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    whole = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    np.testing.assert_array_equal(from_memory(file, Decoding(21)), ImageOps.cover(whole, (21, 21)))


# Red beside blue, 64 by 32, to be turned a quarter clockwise. Made with pillow-heif.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAAGoAAgAAAAACVgABAAAAAAAAACQAAAA4aWluZgAAAAAA"
    "AgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADm"
    "aXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAq"
    "QgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQAN"
    "AAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xhcAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBp"
    "eGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEAAQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEA"
    "AQAAAJZtZGF0AAAAZigBrxOA+BDhp//8TSj/+nXPD9PMiYn/+tNSR/hUO//WicPySkWzrHl9nv8H4h1KpEq3xpK+HfM2"
    "sf+d4tvFAhneIy6JZXLEP+zlxMa+qdw77mN6fapRbf83mqG4xuGn3Gx6O58SuAAAAAZFeGlmAABNTQAqAAAACAABARIA"
    "AwAAAAEABgAAAAAAAA=="
)


def red_beside_blue():
    image = Image.new("RGB", (64, 32), "red")
    image.paste("blue", (32, 0, 64, 32))
    return image


def odd_exif():
    tags = [(274, 3, 1, b"\6\0\0\0"), (282, 2, 3, b"72\0\0")]  # The resolution is text.
    start = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags))
    return start + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)


@pytest.mark.parametrize("kind", ["heic", "avif", "tiff", "webp", "jpeg"])
def test_a_turned_photograph_stands_upright(kind):
    exif = odd_exif() if kind == "jpeg" else turned(6)
    file = HEIC if kind == "heic" else saved(red_beside_blue(), kind, exif=exif)
    pixels = from_memory(file, Decoding(64))
    assert pixels.shape == (64, 32, 3)
    np.testing.assert_allclose(pixels[[8, 56], 16], [[255, 0, 0], [0, 0, 255]], atol=8)


def test_damaged_metadata_does_not_cost_the_picture():
    file = saved(red_beside_blue(), "png", exif=b"Exif\0\0not a directory")
    np.testing.assert_array_equal(from_memory(file, Decoding(64)), red_beside_blue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["heic", "avif", "jpeg", "png", "tiff", "webp", "gif"])
def test_damage_anywhere_gives_a_picture_or_names_the_file(kind):
    file = HEIC if kind == "heic" else saved(noise(24, 24), kind)
    rng, refused = np.random.default_rng(0), 0
    for place in rng.integers(len(file), size=12):
        for damaged in (file[:place], file[:place] + bytes(20) + file[place + 20 :]):
            try:
                assert from_memory(damaged, Decoding(8), "cat").shape[2] == 3
            except decoder.Unreadable as error:
                refused += error.name == "cat"
    assert refused


def test_bytes_file_objects_arrays_and_pillow_images_agree():
    file = saved(image := noise(9, 7), "png")
    for form in (file, bytearray(file), stream := io.BytesIO(file), np.asarray(image), image):
        np.testing.assert_array_equal(from_memory(form, Decoding(8)), image)
    assert not stream.closed
    with pytest.raises(UserError, match="truncated"):
        from_memory(Image.open(io.BytesIO(file[:100])), Decoding(8))
    with pytest.raises(UserError, match=r"got uint8 of shape \[3, 7, 9\]"):
        from_memory(np.zeros((3, 7, 9), np.uint8), Decoding(8))


@pytest.mark.parametrize(("ink", "behind"), [(255, 0), (245, 0), (0, 255), (200, 255)])
def test_only_a_drawing_that_would_vanish_on_white_gets_black(ink, behind):
    drawing = Image.new("RGBA", (8, 8))
    drawing.paste((ink, ink, ink, 255), (2, 2, 6, 6))
    assert from_memory(drawing, Decoding(8))[0, 0, 0] == 255
    pixels = from_memory(drawing, Decoding(8, background="contrast"))
    assert (pixels[0, 0, 0], pixels[4, 4, 0]) == (behind, ink)


def test_a_colour_profile_is_followed_only_if_asked():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With the tags of its red and blue exchanged, the profile says that the channels are BGR.
    bgr = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image, following = noise(9, 7), Decoding(8, colour_profiles=True)
    file = saved(image, "png", icc_profile=bgr)
    np.testing.assert_allclose(
        from_memory(file, following), np.asarray(image, int)[..., ::-1], atol=2
    )
    np.testing.assert_array_equal(from_memory(file, Decoding(8)), image)
    for profile in (srgb, bgr[:200]):
        file = saved(image, "png", icc_profile=profile)
        np.testing.assert_array_equal(from_memory(file, following), image)
