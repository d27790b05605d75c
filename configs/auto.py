"""The default of `learn`: `recommended` where training is worth its time, otherwise `frozen`.

    python main.py learn MODEL_DIR FOLDER

It chooses again for each addition, by the device and the number of images. It keeps the trained
model only if that is more accurate on held-out images.
"""

from ml_collections import ConfigDict

from clvit.config import load_config


def get_config() -> ConfigDict:
    config = load_config("recommended")
    config.method = "auto"
    config.train.on_trial = True
    config.micro_batches = 1  # It trains only on an accelerator.
    config.frozen.views = 1  # If a head is trained, each image is encoded once.
    return config
