"""L2P (Wang et al., 2022): a frozen ViT, and a pool of prompts from which each image picks.

    python main.py --config=configs/rivals/l2p.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/l2p.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/l2p.py:quick  # as arcl_cifar:quick

It has the official code's sizes, learning rate and initial values. In that code a batch votes for
its prompts, which reveals a test batch's task. Here each image picks its own.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import as_l2p_is_published, on_supervised_vit_small, trained_on_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=5, batch_size=128, schedule="constant")
    config.method = "l2p"
    config.train.learning_rate = 0.03 * config.batch_size / 256
    config.l2p.update(spread=0.01, signed=False)
    if variant:
        on_supervised_vit_small(config)
        config.train.learning_rate = 0.0056
        config.l2p.length = 2  # A prompt token to every five patches, as at 224 pixels.
    else:
        as_l2p_is_published(config)
    return config
