"""AutoAugment's published policies (Cubuk et al., 2019) for CIFAR-10 and ImageNet."""

import random

from PIL import Image, ImageOps

from clvit.data.augment import randaugment

# A row is one sub-policy: two of (operation, probability, strength out of 9).
_TABLES = {
    "autoaugment_cifar": """
        invert 0.1 0            contrast 0.2 6
        rotate 0.7 2            translate_x 0.3 9
        sharpness 0.8 1         sharpness 0.9 3
        shear_y 0.5 8           translate_y 0.7 9
        autocontrast 0.5 0      equalize 0.9 0
        shear_y 0.2 7           mild_posterize 0.3 7
        color 0.4 3             brightness 0.6 7
        sharpness 0.3 9         brightness 0.7 9
        equalize 0.6 0          equalize 0.5 0
        contrast 0.6 7          sharpness 0.6 5
        color 0.7 7             translate_x 0.5 8
        equalize 0.3 0          autocontrast 0.4 0
        translate_y 0.4 3       sharpness 0.2 6
        brightness 0.9 6        color 0.2 8
        solarize 0.5 2          invert 0.0 0
        equalize 0.2 0          autocontrast 0.6 0
        equalize 0.2 0          equalize 0.6 0
        color 0.9 9             equalize 0.6 0
        autocontrast 0.8 0      solarize 0.2 8
        brightness 0.1 3        color 0.7 0
        solarize 0.4 5          autocontrast 0.9 0
        translate_y 0.9 9       translate_y 0.7 9
        autocontrast 0.9 0      solarize 0.8 3
        equalize 0.8 0          invert 0.1 0
        translate_y 0.7 9       autocontrast 0.9 0
    """,
    "autoaugment_imagenet": """
        mild_posterize 0.4 8    rotate 0.6 9
        solarize 0.6 5          autocontrast 0.6 0
        equalize 0.8 0          equalize 0.6 0
        mild_posterize 0.6 7    mild_posterize 0.6 6
        equalize 0.4 0          solarize 0.2 4
        equalize 0.4 0          rotate 0.8 8
        solarize 0.6 3          equalize 0.6 0
        mild_posterize 0.8 5    equalize 1.0 0
        rotate 0.2 3            solarize 0.6 8
        equalize 0.6 0          mild_posterize 0.4 6
        rotate 0.8 8            color 0.4 0
        rotate 0.4 9            equalize 0.6 0
        equalize 0.0 0          equalize 0.8 0
        invert 0.6 0            equalize 1.0 0
        color 0.6 4             contrast 1.0 8
        rotate 0.8 8            color 1.0 2
        color 0.8 8             solarize 0.8 7
        sharpness 0.4 7         invert 0.6 0
        shear_x 0.6 5           equalize 1.0 0
        color 0.4 0             equalize 0.6 0
        equalize 0.4 0          solarize 0.2 4
        solarize 0.6 5          autocontrast 0.6 0
        invert 0.6 0            equalize 1.0 0
        color 0.6 4             contrast 1.0 8
        equalize 0.8 0          equalize 0.6 0
    """,
}
POLICIES = {
    name: [(words[:3], words[3:]) for words in map(str.split, table.strip().splitlines())]
    for name, table in _TABLES.items()
}
# The ranges are RandAugment's, except that posterising goes from 8 bits down to 4.
OPERATIONS = randaugment.OPERATIONS | {
    "mild_posterize": lambda image, v: ImageOps.posterize(image, 8 - round(4 * abs(v)))
}


def auto_augment(image: Image.Image, rng: random.Random, policy: str) -> Image.Image:
    """Applies one of the policy's sub-policies."""
    for name, probability, strength in rng.choice(POLICIES[policy]):
        if rng.random() < float(probability):
            image = OPERATIONS[name](image, rng.choice((-1, 1)) * int(strength) / 9)
    return image
