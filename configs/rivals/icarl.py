"""iCaRL (Rebuffi et al., 2017) on HC2D's ConViT: replay, distillation and exemplar means.

    python main.py --config=configs/rivals/icarl.py        # as hc2d_cifar
    python main.py --config=configs/rivals/icarl.py:cpu    # as hc2d_cifar:cpu

The loss is the cross-entropy plus KD, as in PyCIL. KD is the cross-entropy from the previous
model's softmax over the old classes. The paper has a sigmoid for each class instead.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "icarl"
    return config
