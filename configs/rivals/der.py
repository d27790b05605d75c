"""DER (Yan et al., 2021) on HC2D's ConViT: replay, and a whole backbone for each task.

    python main.py --config=configs/rivals/der.py        # as hc2d_cifar
    python main.py --config=configs/rivals/der.py:cpu    # as hc2d_cifar:cpu

There is no pruning. The head keeps its weights between stages, where the authors draw it afresh. A
fitted head reads only the first backbone.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "der"
    return config
