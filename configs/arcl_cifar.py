"""ARCL-ViT on CIFAR-100: 100 classes in 10 tasks, on a pretrained ViT, storing no images.

    python main.py --config=configs/arcl_cifar.py        # ViT-B/16 at 224, for accelerators
    python main.py --config=configs/arcl_cifar.py:cpu    # DINOv2-S at 84, on a subset

docs/results.md has the measured times and scores.
"""

from ml_collections import ConfigDict

from clvit.config import arcl_config

VARIANTS = ("cpu",)


def get_config(variant: str = "") -> ConfigDict:
    config = arcl_config(cpu=variant == "cpu")
    config.augment.update(eval_crop=1, eval_stretch=False)
    if not variant:
        config.augment.policy = "autoaugment_cifar"
    return config
