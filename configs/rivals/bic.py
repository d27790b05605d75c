"""BiC (Wu et al., 2019) on HC2D's ConViT: replay, distillation and bias correction.

    python main.py --config=configs/rivals/bic.py        # as hc2d_cifar
    python main.py --config=configs/rivals/bic.py:cpu    # as hc2d_cifar:cpu

The loss is WA's. The scale and shift of the new logits are fitted to convergence on a tenth of the
memory, with a scale from 0.05 to 20, where the paper trains them by SGD.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "bic"
    config.memory.shards = 1  # An image that one shard holds out could train in another.
    return config
