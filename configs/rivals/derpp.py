"""DER++ (Buzzega et al., 2020) on HC2D's ConViT: replay of labels and of stored logits.

    python main.py --config=configs/rivals/derpp.py        # as hc2d_cifar
    python main.py --config=configs/rivals/derpp.py:cpu    # as hc2d_cifar:cpu

docs/rivals-scratch.md describes it, and docs/league.md compares it.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "derpp"
    return config
