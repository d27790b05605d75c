"""DyTox on CIFAR-100: the baseline of hc2d_cifar, which differs in nothing but HC2D's phases.

    python main.py --config=configs/dytox_cifar.py        # the paper's scale, for accelerators
    python main.py --config=configs/dytox_cifar.py:cpu    # the same benchmark, a far smaller model
    python main.py --config=configs/dytox_cifar.py:quick  # that model on 30% of the images

docs/results.md has the measured times and scores.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "dytox"
    return config
