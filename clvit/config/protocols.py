"""What the configs of the rivals that train a pretrained ViT share."""

import numpy as np
from ml_collections import ConfigDict

from clvit.config.loading import load_config


def pretrained_cifar(variant: str, *, epochs: int, batch_size: int, schedule: str) -> ConfigDict:
    """Returns the split of CIFAR-100 that their papers use, or else a variant of `arcl_cifar`.

    A variant keeps its own epochs, batch size and schedule, so that all methods have one budget.
    """
    config = load_config(f"arcl_cifar:{variant}")
    config.head = "concatenated"
    config.train.update(parameters="all", temperature=1, head_rate_factor=1, weight_decay=0)
    if not variant:
        config.batch_size = batch_size
        config.train.update(epochs=epochs, schedule=schedule)
        config.augment.update(flip=True, policy="none", eval_crop=0.875)
        config.data.class_order = tuple(np.random.RandomState(1993).permutation(100).tolist())
    return config
