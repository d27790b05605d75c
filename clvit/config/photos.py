"""The recipe that `learn`'s configs share."""

from ml_collections import ConfigDict

from clvit.config.arcl import arcl_config


def photos_config(method: str) -> ConfigDict:
    """Returns `method` on DINOv2-S at its own size, for a few dozen photographs a class."""
    config = arcl_config()
    config.update(seed=0, method=method, head="discriminant", batch_size=16, checkpoint_seconds=120)
    config.micro_batches = 4  # A whole batch at once takes 6 GB.
    config.heads.fit_shrinkage = True
    config.model.weights = "facebook/dinov2-small"
    config.augment.update(flip=True, policy="none", eval_crop=1, eval_stretch=False)
    config.train.update(epochs=3, learning_rate=1e-5, head_rate_factor=1000)
    config.memory.size = 1000
    config.hc2d.placement = "only"  # It suits a pretrained encoder.
    config.frozen.views = config.hc2d.views = config.balance.views = 1
    for phase in (config.hc2d.separate, config.hc2d.consolidate, config.balance):
        phase.update(epochs=10, learning_rate=1e-5, schedule="cosine")
    return config
