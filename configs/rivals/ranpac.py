"""RanPAC (McDonnell et al., 2023): adapt on the first task, then ridge on 10,000 random features.

    python main.py --config=configs/rivals/ranpac.py                          # on ViT-B/16
    python main.py --config=configs/rivals/ranpac.py:cpu                      # as arcl_cifar:cpu
    python main.py --config=configs/rivals/ranpac.py --config.method=frozen   # with no adaptation

Unlike in its authors' code, the adapters have no dropout, and the ridge penalty is chosen on at
most 5,000 of a task's images. With --config.method=frozen it trains no adapters.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"simplecil:{variant}")
    config.update(method="ranpac", head="ranpac")
    config.train.update(
        freeze_after=1,
        optimizer="sgd",
        learning_rate=0.01,
        head_rate_factor=1,
        schedule="cosine",
        weight_decay=5e-4,
        temperature=1,
    )
    if not variant:
        config.batch_size, config.train.epochs = 48, 20
        config.augment.eval_crop = 1.0
    return config
