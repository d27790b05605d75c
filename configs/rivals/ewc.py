"""EWC (Kirkpatrick et al., 2017) on HC2D's ConViT: a penalty on the weights that matter.

    python main.py --config=configs/rivals/ewc.py        # as hc2d_cifar
    python main.py --config=configs/rivals/ewc.py:cpu    # as hc2d_cifar:cpu

As in PyCIL, a weight's importance is the capped mean squared gradient of whole batches, so
ewc.weight depends on the batch size. The paper squares each image's gradient.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.method = "ewc"
    return config
