"""Training with weight averaging, under a closed-form head that is refitted to the old images.

    python main.py learn MODEL_DIR FOLDER --config=recommended    # DINOv2-S at 224 pixels
    python main.py --config=configs/recommended.py:cpu            # CIFAR-100, as arcl_cifar:cpu
    python main.py --config=configs/recommended.py:quick          # as arcl_cifar:quick

With --config.method=frozen it is the frozen control under the same head. See docs/methods.md.
The other recipes of `learn` are this one with a few changes.
"""

from ml_collections import ConfigDict

from clvit.config import default_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = default_config()
    config.update(method="seq_ft", head="auto", batch_size=16, checkpoint_seconds=120)
    config.micro_batches = 4  # On a CPU a whole batch at once takes 6 GB.
    config.data.feature_cache_mb = 1024
    config.model.update(weights="facebook/dinov2-small", image_size=224, embedding="auto")
    config.augment.update(crop="resized", policy="none")
    config.pixels.update(colour_profiles=True, background="contrast", auto_crop=True)
    config.heads.update(carry=True, carry_ridge=3.0, fit_shrinkage=True, keep_features=True)
    config.heads.embed_again = True
    config.average.update(floor=0.0, by_images=True)
    config.train.update(
        parameters="qkv",
        epochs=3,
        optimizer="adam",
        learning_rate=1e-5,
        head_rate_factor=20,
        head_start="discriminant",
        schedule="cosine",
        warmup_epochs=0,
        weight_decay=0,
        temperature=16,
        label_smoothing=0,
        repeats=1,
    )
    if variant:
        config.update(seed=2025, batch_size=50, micro_batches=1)
        config.data.update(train_per_class=100, test_per_class=30)
        config.pixels = default_config().pixels  # As in arcl_cifar, whose protocol this is.
        config.head = "discriminant"  # The variants were tuned and measured with this head.
        config.model.update(image_size=84, embedding="class")
        config.augment.update(crop="padded", padding=8)
        config.train.learning_rate = 5e-5
        config.frozen.views = config.hc2d.views = config.balance.views = 1
        config.hc2d.separate.epochs = config.hc2d.consolidate.epochs = config.balance.epochs = 3
    if variant == "quick":
        config.batch_size, config.train.epochs = 16, 2
        config.data.update(largest_classes=40, num_tasks=5, train_per_class=40, test_per_class=25)
    return config
