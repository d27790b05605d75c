"""The most accurate recipe here that stores no images: averaged weights and carried statistics.

    python main.py learn MODEL_DIR FOLDER --config=recommended    # DINOv2-S at 224 pixels
    python main.py --config=configs/recommended.py:cpu            # CIFAR-100, as arcl_cifar:cpu

With --config.method=frozen it is the frozen control under the same head. See docs/recommended.md.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu",)


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"arcl_cifar:{variant}")
    config.data.workers, config.augment.on_device = 0, False
    config.update(method="seq_ft", head="discriminant")
    config.heads.update(carry=True, fit_shrinkage=True)
    config.average.floor = 0.25
    config.train.update(head_start="discriminant", temperature=16, head_rate_factor=20)
    config.train.update(learning_rate=5e-5, schedule="cosine", weight_decay=0)
    if variant == "cpu":
        return config
    config.update(seed=0, batch_size=16, checkpoint_seconds=120)
    config.micro_batches = 4  # On a CPU a whole batch at once takes 6 GB.
    config.model.weights = "facebook/dinov2-small"
    config.pixels.update(colour_profiles=True, background="contrast")
    config.augment.update(flip=True, policy="none")
    config.train.update(epochs=3, learning_rate=1e-5)
    return config
