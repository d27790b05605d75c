"""DualPrompt (Wang et al., 2022): a frozen ViT, a shared prefix, and a prefix for each task.

    python main.py --config=configs/rivals/dualprompt.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/dualprompt.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/dualprompt.py:quick  # as arcl_cifar:quick

It has the official code's sizes, learning rate and initial values. In that code a batch votes for
its prefix, which reveals a test batch's task, and may pick a task that is still to come. Here each
image picks its own, among the learned tasks.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import as_l2p_is_published, on_supervised_vit_small, trained_on_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=5, batch_size=24, schedule="constant")
    config.method = "dualprompt"
    config.train.learning_rate = 0.03 * config.batch_size / 256
    config.dualprompt.update(spread=0.01, signed=False)
    if variant:
        on_supervised_vit_small(config)
        config.train.learning_rate = 0.001875  # That of a batch of 16, for both variants.
    else:
        as_l2p_is_published(config)
    return config
