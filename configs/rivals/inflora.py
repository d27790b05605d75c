"""InfLoRA (Liang and Li, 2024): a LoRA for each task, on inputs that earlier ones did not use.

    python main.py --config=configs/rivals/inflora.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/inflora.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/inflora.py:quick  # as arcl_cifar:quick

In its authors' code, the first task's basis stops one vector short of its threshold. Here it
reaches it. `learn` cannot know the number of tasks, so it treats each addition as the last.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import LABEL_ORDER, trained_on_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=20, batch_size=128, schedule="coda")
    config.method = "inflora"
    config.train.learning_rate = 5e-4
    if not variant:
        config.augment.eval_crop, config.data.class_order = 1.0, LABEL_ORDER
    return config
