"""ER-ACE (Caccia et al., 2022) on HC2D's ConViT: replay with an asymmetric cross-entropy.

    python main.py --config=configs/rivals/er_ace.py        # as hc2d_cifar
    python main.py --config=configs/rivals/er_ace.py:cpu    # as hc2d_cifar:cpu

Each task takes several epochs, and its exemplars are herded afterwards. The paper makes one pass,
and fills a reservoir.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "er_ace"
    return config
