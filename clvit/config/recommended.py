"""The recipe that we recommend. `docs/recommended.md` says what each part is worth."""

from ml_collections import ConfigDict

from clvit.config.arcl import arcl_config
from clvit.config.photos import photos_config


def recommended_config(cpu: bool = False) -> ConfigDict:
    """Returns it for photographs at 224 pixels, or on the protocol of `arcl_cifar:cpu`."""
    if cpu:
        config = arcl_config(cpu=True)
        config.augment.update(eval_crop=1, eval_stretch=False)
    else:
        config = photos_config("seq_ft")
    config.update(method="seq_ft", head="discriminant")
    config.heads.update(carry=True, fit_shrinkage=True)
    config.average.floor = 0.25
    config.train.update(head_start="discriminant", temperature=16, head_rate_factor=20)
    config.train.update(learning_rate=5e-5 if cpu else 1e-5, schedule="cosine", weight_decay=0)
    return config
