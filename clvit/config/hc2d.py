"""The recipe that HC2D's two benchmarks share."""

from ml_collections import ConfigDict

from clvit.config.defaults import default_config


def hc2d_config(cpu: bool = False) -> ConfigDict:
    """Returns DyTox's CIFAR-100 recipe with HC2D, or its reduction for a CPU."""
    config = default_config()  # The defaults are most of it.
    config.method = "dytox_hc2d"
    if not cpu:
        config.memory.shards = 2  # The paper's "distributed" memory.
        return config
    config.batch_size = 64
    config.checkpoint_seconds = 60
    config.augment.update(padding=2, policy="none")
    config.model.update(
        patch_size=8, width=96, heads=4, depth=1, mlp_ratio=2, drop_path=0, stem="convolutional"
    )
    config.train.update(
        epochs=12,
        learning_rate=2e-3,
        schedule="cosine",
        warmup_epochs=0.5,
        weight_decay=0.05,
        repeats=1,
    )
    config.hc2d.views = 1
    config.hc2d.separate.update(epochs=2, learning_rate=2e-4)
    config.hc2d.consolidate.update(epochs=2, learning_rate=2e-4)
    config.balance.update(epochs=10, learning_rate=5e-4, schedule="cosine", views=4)
    return config
