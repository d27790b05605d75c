"""FeCAM (Goswami et al., 2023): a Mahalanobis distance for each class, on a frozen ViT.

    python main.py --config=configs/rivals/fecam.py        # on ViT-B/16
    python main.py --config=configs/rivals/fecam.py:cpu    # as arcl_cifar:cpu

On ImageNet-R its authors set fecam.shrinkage and fecam.off_diagonal to 10.
"""

from ml_collections import ConfigDict

from clvit.config import load_config
from clvit.config.protocols import LABEL_ORDER

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"simplecil:{variant}")
    config.head = "fecam"
    if not variant:
        config.augment.update(eval_crop=1.0, eval_stretch=True)  # Stretching is bilinear.
        config.data.class_order = LABEL_ORDER
    return config
