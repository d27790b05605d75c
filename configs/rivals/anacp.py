"""AnaCP (Momeni et al., 2025): a contrastive projection in closed form, on a frozen ViT.

    python main.py --config=configs/rivals/anacp.py        # on ViT-B/16
    python main.py --config=configs/rivals/anacp.py:cpu    # as arcl_cifar:cpu

The published runs also train an adapter on the first task, and this does not.

clvit/heads/anacp.py names the other differences from its authors' code.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"simplecil:{variant}")
    config.head = "anacp"
    return config
