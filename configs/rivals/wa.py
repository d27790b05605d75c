"""WA (Zhao et al., 2020) on HC2D's ConViT: replay, distillation and weight aligning.

    python main.py --config=configs/rivals/wa.py        # as hc2d_cifar
    python main.py --config=configs/rivals/wa.py:cpu    # as hc2d_cifar:cpu

The loss is (1 - s) cross-entropy + s KD, where s is the old classes' fraction of all classes. KD is
the cross-entropy from the previous model's softmax over the old classes. As in PyCIL, the bias is
not scaled and no weight is clipped.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "wa"
    return config
