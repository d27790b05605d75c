"""DER++ (Buzzega et al., 2020) on HC2D's ConViT: replay of labels and of stored logits.

    python main.py --config=configs/rivals/derpp.py        # as hc2d_cifar
    python main.py --config=configs/rivals/derpp.py:cpu    # as hc2d_cifar:cpu

Exemplars are herded after their task, and their logits are stored then. The paper fills a
reservoir during training instead.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "derpp"
    return config
