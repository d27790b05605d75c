"""HC2D on DyTox and CIFAR-100, from scratch: 100 classes in 10 tasks, with 2,000 stored images.

    python main.py --config=configs/hc2d_cifar.py        # the paper's scale, for accelerators
    python main.py --config=configs/hc2d_cifar.py:cpu    # the same benchmark, a far smaller model
    python main.py --config=configs/hc2d_cifar.py:quick  # that model on 30% of the images

The paper also has 20 and 50 tasks. Seeds 0, 1 and 2 take DyTox's three class orders.
docs/results.md has the measured times and scores.
"""

from ml_collections import ConfigDict

from clvit.config import default_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = default_config()  # The defaults are most of DyTox's recipe.
    config.method = "dytox_hc2d"
    config.data.order = "dytox"
    # Phase I takes a quarter of the task's epochs, at its learning rate. See docs/methods.md.
    if not variant:
        config.data.workers, config.augment.on_device = -1, True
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
    config.hc2d.separate.update(epochs=3, learning_rate=config.train.learning_rate)
    config.hc2d.consolidate.update(epochs=6, learning_rate=2e-3)  # For the other placements.
    config.balance.update(epochs=10, learning_rate=5e-4, schedule="cosine", views=4)
    if variant == "quick":
        config.data.train_per_class = 150
        config.memory.size = 600  # The same 4% of the training images.
    return config
