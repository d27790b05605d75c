"""CODA-Prompt (Smith et al., 2023): a frozen ViT, and prefixes that each image mixes for itself.

    python main.py --config=configs/rivals/coda_prompt.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/coda_prompt.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/coda_prompt.py:quick  # as arcl_cifar:quick

Its authors divide 100 components among the tasks. Here each task has 10, which is the same for 10
tasks. For 50 tasks, set coda_prompt.components=2. As in their code, there is no orthogonality
penalty. The weights are ImageNet-21K's, without their tuning on ImageNet-1K.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import on_supervised_vit_small, trained_on_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=20, batch_size=128, schedule="coda")
    config.method = "coda_prompt"
    config.train.learning_rate = 1e-3
    config.augment.eval_crop = 1.0
    if variant:
        on_supervised_vit_small(config)
    return config
