"""HC2D on DyTox and CIFAR-100, from scratch: 100 classes in 10 tasks, with 2,000 stored images.

    python main.py --config=configs/hc2d_cifar.py        # the paper's scale, for accelerators
    python main.py --config=configs/hc2d_cifar.py:cpu    # the same benchmark, a far smaller model

The paper also has 20 and 50 tasks. Seeds 0, 1 and 2 take DyTox's three class orders.
docs/results.md has the measured times and scores.
"""

from ml_collections import ConfigDict

from clvit.config import hc2d_config

VARIANTS = ("cpu",)


def get_config(variant: str = "") -> ConfigDict:
    config = hc2d_config(cpu=variant == "cpu")
    config.data.order = "dytox"
    return config
