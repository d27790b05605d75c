"""The default for your own images: a frozen DINOv2 under the discriminant head.

    python main.py learn MODEL_DIR FOLDER

It trains nothing and stores no images, and the order of the classes makes no difference.
"""

from ml_collections import ConfigDict

from clvit.config import photos_config


def get_config() -> ConfigDict:
    return photos_config("frozen")
