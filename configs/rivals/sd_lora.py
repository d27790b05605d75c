"""SD-LoRA (Wu et al., 2025): a LoRA for each task, whose magnitude keeps training later.

    python main.py --config=configs/rivals/sd_lora.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/sd_lora.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/sd_lora.py:quick  # as arcl_cifar:quick

docs/rivals-pretrained.md says where it departs from its authors' code.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import trained_on_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=20, batch_size=128, schedule="constant")
    config.method = "sd_lora"
    config.train.update(optimizer="sgd", learning_rate=8e-3)
    return config
