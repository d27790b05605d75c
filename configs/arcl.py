"""ARCL on your own images: the recommended recipe with ARCL's masks. It stores no images.

    python main.py learn MODEL_DIR FOLDER --config=arcl

On a CPU it is far slower than `frozen`, which trains nothing.
"""

from ml_collections import ConfigDict

from clvit.config import load_config


def get_config() -> ConfigDict:
    config = load_config("recommended")
    config.method = "arcl"
    return config
