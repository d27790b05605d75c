"""WA (Zhao et al., 2020) on HC2D's ConViT: replay, distillation and weight aligning.

    python main.py --config=configs/rivals/wa.py        # as hc2d_cifar
    python main.py --config=configs/rivals/wa.py:cpu    # as hc2d_cifar:cpu

docs/rivals-scratch.md describes it, and docs/league.md has its published score.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "wa"
    return config
