"""ARCL on your own images: it trains DINOv2's attention under masks, and stores no images.

    python main.py learn MODEL_DIR FOLDER --config=arcl

On a CPU it is far slower than the default, which trains nothing.
"""

from ml_collections import ConfigDict

from clvit.config import photos_config


def get_config() -> ConfigDict:
    return photos_config("arcl")
