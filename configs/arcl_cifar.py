"""ARCL-ViT on CIFAR-100: 100 classes in 10 tasks, on a pretrained ViT, storing no images.

    python main.py --config=configs/arcl_cifar.py        # ViT-B/16 at 224, for accelerators
    python main.py --config=configs/arcl_cifar.py:cpu    # DINOv2-S at 84, on a subset
    python main.py --config=configs/arcl_cifar.py:quick  # that model on 40 classes in 5 tasks

The recipe is that of the released code, and at the paper's scale so is the checkpoint. The variants
take another, so their scores do not compare with the paper's.
docs/results.md has the measured times and scores.
"""

from ml_collections import ConfigDict

from clvit.config import default_config

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = default_config()
    config.update(seed=2025, method="arcl", head="refined", batch_size=100)
    config.data.feature_cache_mb, config.heads.refine_group = 1024, 200
    config.model.update(weights="timm/vit_base_patch16_224.augreg_in21k", image_size=224)
    config.augment.update(crop="resized", flip=False, policy="autoaugment_cifar")
    config.train.update(
        parameters="qkv",
        epochs=50,
        optimizer="adam",
        learning_rate=1e-4,
        head_rate_factor=100,
        schedule="step",
        warmup_epochs=0,
        weight_decay=5e-5,
        temperature=30,
        label_smoothing=0,
        repeats=1,
    )
    if not variant:
        config.data.workers, config.augment.on_device = -1, True
    else:
        config.update(batch_size=50, checkpoint_seconds=120)
        config.data.update(train_per_class=100, test_per_class=30)
        config.model.update(weights="facebook/dinov2-small", image_size=84)
        config.augment.update(crop="padded", padding=8, flip=True, policy="none")
        config.train.epochs = 3
        config.frozen.views = config.hc2d.views = config.balance.views = 1
        config.hc2d.separate.epochs = config.hc2d.consolidate.epochs = config.balance.epochs = 3
    if variant == "quick":
        config.batch_size = 16
        config.data.update(largest_classes=40, num_tasks=5, train_per_class=40, test_per_class=25)
        config.train.epochs = 2
    return config
