"""The cheapest of four frozen backbones that is as accurate on your images as the best of them.

    python main.py learn MODEL_DIR FOLDER --config=best
    python main.py rebuild MODEL_DIR FOLDER --config=best    # upgrades a model

It tries them on up to 1,000 images. The three checkpoints are downloads of 1.9 GB in all.
A benchmark run chooses nothing, and takes the last.
"""

from ml_collections import ConfigDict

from clvit.config import load_config


def get_config() -> ConfigDict:
    config = load_config("frozen")
    dinov2, siglip2 = "facebook/dinov2-base", "google/siglip2-base-patch16-224"
    config.model.candidates = (config.model.weights, siglip2, dinov2, f"{dinov2}+{siglip2}")
    config.model.weights = config.model.candidates[-1]
    return config
