"""SimpleCIL (Zhou et al., 2023): the nearest class mean, by cosine, on a frozen ViT.

    python main.py --config=configs/rivals/simplecil.py        # on ViT-B/16
    python main.py --config=configs/rivals/simplecil.py:cpu    # as arcl_cifar:cpu

It has no known difference from its authors' code.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import pretrained_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = pretrained_cifar(variant)
    config.update(method="frozen", head="class_mean")
    return config
