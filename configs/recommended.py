"""The most accurate recipe here that stores no images: averaged weights and carried statistics.

    python main.py learn MODEL_DIR FOLDER --config=recommended    # DINOv2-S at 224 pixels
    python main.py --config=configs/recommended.py:cpu            # CIFAR-100, as arcl_cifar:cpu

With --config.method=frozen it is the frozen control under the same head. See docs/recommended.md.
"""

from ml_collections import ConfigDict

from clvit.config import recommended_config

VARIANTS = ("cpu",)


def get_config(variant: str = "") -> ConfigDict:
    return recommended_config(cpu=variant == "cpu")
