"""SD-LoRA (Wu et al., 2025): a LoRA for each task, whose magnitude keeps training later.

    python main.py --config=configs/rivals/sd_lora.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/sd_lora.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/sd_lora.py:quick  # as arcl_cifar:quick

Its authors' code has room for 20 earlier tasks, and here there is no limit. The norms, and the
magnitudes' restart at 0.8, follow that code and not the paper. The weights are ImageNet-21K's,
without their tuning on ImageNet-1K.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import trained_on_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=20, batch_size=128, schedule="constant")
    config.method = "sd_lora"
    config.train.update(optimizer="sgd", learning_rate=8e-3)
    return config
