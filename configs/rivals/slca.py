"""SLCA (Zhang et al., 2023): a slowly trained ViT, whose head is aligned on class Gaussians.

    python main.py --config=configs/rivals/slca.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/slca.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/slca.py:quick  # as arcl_cifar:quick

DINOv2's features collapse at the published learning rate of 1e-4, so the variants train the
backbone at 1e-6. The head keeps its 0.01.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import trained_on_cifar
from clvit.models.networks import CIFAR_STATISTICS

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=20, batch_size=128, schedule="late_step")
    config.update(method="slca", head="aligned")
    config.train.update(optimizer="sgd", learning_rate=1e-4, head_rate_factor=100)
    config.train.weight_decay = 5e-4
    if variant:  # DINOv2's features collapse at 1e-4. The head's learning rate stays 0.01.
        config.train.update(learning_rate=1e-6, head_rate_factor=10_000)
    else:
        config.model.mean, config.model.std = CIFAR_STATISTICS
        config.augment.brightness = 63 / 255
    return config
