import io

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits, load_sample_images

from clvit.data.images import near_duplicates


def groups(pictures):
    prints = [
        near_duplicates.fingerprint(np.asarray(picture.convert("RGB"))) for picture in pictures
    ]
    return near_duplicates.groups(np.stack(prints)).tolist()


def resaved(image, quality):
    image.save(file := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(file)


def test_each_photograph_is_joined_to_its_copies_and_to_nothing_else():
    rng = np.random.default_rng(0)
    tiles = [
        Image.fromarray(photo[top : top + 140, left : left + 160])
        for photo in load_sample_images().images
        for top in (140, 280)
        for left in (160, 320)
    ]
    made = []
    for tile in tiles * 6:
        copy = ImageOps.scale(tile.rotate(90 * rng.integers(4), expand=True), rng.uniform(0.6, 2))
        copy = ImageOps.mirror(copy) if rng.random() < 0.5 else copy
        made.append(resaved(copy, int(rng.integers(60, 95))))
    assert groups(tiles + made) == [*range(8)] * 7


def test_similar_flat_and_recoloured_pictures_stay_apart():
    digits = [Image.fromarray(np.uint8(15 * digit)) for digit in load_digits().images[:600]]
    flat = [Image.new("L", (8, 8), shade) for shade in (0, 1, 254, 255)]
    tinted = [ImageOps.colorize(digits[0], "black", ink) for ink in ("red", "green", "blue")]
    assert groups(digits + flat + tinted) == [*range(607)]


def test_a_large_group_is_whole():
    digit = Image.fromarray(np.uint8(15 * load_digits().images[3]))
    assert set(groups([digit, ImageOps.mirror(digit)] * 100)) == {0}
