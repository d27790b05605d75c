"""The recipe that ARCL's three benchmarks share."""

from ml_collections import ConfigDict

from clvit.config.defaults import default_config


def arcl_config(cpu: bool = False) -> ConfigDict:
    """Returns the recipe of ARCL's released code for photographs, or its reduction for a CPU."""
    config = default_config()
    config.update(seed=2025, method="arcl", head="refined", batch_size=100)
    # The authors' checkpoint is timm/vit_base_patch16_224.augreg_in21k; see docs/arcl.md.
    config.model.update(weights="google/vit-base-patch16-224-in21k", image_size=224)
    config.model.update(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))  # If none is stated.
    config.augment.update(
        crop="resized",
        flip=False,
        policy="autoaugment_imagenet",
        eval_crop=0.875,
        eval_stretch=True,
    )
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
    if cpu:
        config.update(batch_size=50, checkpoint_seconds=120)
        config.data.update(train_per_class=100, test_per_class=30)
        config.model.update(weights="facebook/dinov2-small", image_size=84)
        config.augment.update(crop="padded", padding=8, flip=True, policy="none")
        config.train.epochs = 3
        config.frozen.views = config.hc2d.views = config.balance.views = 1
        config.hc2d.separate.epochs = config.hc2d.consolidate.epochs = config.balance.epochs = 3
    return config
