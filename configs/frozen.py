"""A frozen DINOv2 under a head that chooses itself, for your own images.

    python main.py learn MODEL_DIR FOLDER --config=frozen

It trains nothing and stores no images, and the order of the classes makes no difference.
"""

from ml_collections import ConfigDict

from clvit.config import load_config


def get_config() -> ConfigDict:
    config = load_config("recommended")
    config.method = "frozen"
    config.frozen.views = 1  # If a head is trained, each image is encoded once.
    return config
