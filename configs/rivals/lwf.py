"""LwF (Li and Hoiem, 2016) on HC2D's ConViT: distillation, and no stored images.

    python main.py --config=configs/rivals/lwf.py        # as hc2d_cifar
    python main.py --config=configs/rivals/lwf.py:cpu    # as hc2d_cifar:cpu

The loss is the cross-entropy over the task's own classes, plus 3 KD. KD is the cross-entropy from
the previous model's softmax over the old classes, as in its paper. examples/lwf.py has the variant
with sigmoids.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "lwf"
    return config
