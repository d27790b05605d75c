"""The CIFAR-100 protocol that the rivals on a pretrained ViT share."""

from ml_collections import ConfigDict

from clvit.config.loading import load_config
from clvit.data.orders import SEED_1993_LABELS

LABEL_ORDER = tuple(range(100))


def pretrained_cifar(variant: str) -> ConfigDict:
    """Returns the protocol that most of their papers use, or else a variant of `arcl_cifar`.

    Pixels stay in [0, 1], test images are resized to 256 and cropped to 224, and the classes come
    in the order of NumPy's seed 1993. A variant keeps `arcl_cifar`'s data and backbone, so that all
    methods can be compared on it.
    """
    config = load_config(f"arcl_cifar:{variant}")
    if not variant:
        config.model.update(mean=(0, 0, 0), std=(1, 1, 1))
        config.augment.update(least_area=0.05, flip=True, policy="none", eval_crop=0.875)
        config.data.class_order = SEED_1993_LABELS
    return config


def trained_on_cifar(variant: str, *, epochs: int, batch_size: int, schedule: str) -> ConfigDict:
    """Adds a linear head for each task. A variant keeps its own epochs, batch size and schedule."""
    config = pretrained_cifar(variant)
    config.head = "concatenated"
    config.train.update(parameters="all", temperature=1, head_rate_factor=1, weight_decay=0)
    if variant:
        config.train.head_start = "zero"  # A few dozen steps cannot erase a random start.
    else:
        config.batch_size = batch_size
        config.train.update(epochs=epochs, schedule=schedule)
    return config


def on_supervised_vit_small(config: ConfigDict) -> None:
    """Moves a prompt method's variant, in place, to the kind of ViT that it was made for.

    DINOv2's patch tokens are a seventh of the size, so that prompts overwhelm them.
    """
    config.model.update(weights="timm/vit_small_patch16_224.augreg_in21k", image_size=96)


def as_l2p_is_published(config: ConfigDict) -> None:
    """Sets what the official code of L2P and DualPrompt has in common, in place."""
    config.model.weights = "google/vit-base-patch16-224-in21k"  # The original, and not AugReg's.
    config.data.class_order = LABEL_ORDER
    config.train.head_start = "zero"
