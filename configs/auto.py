"""What `learn` does unless it is told otherwise: `recommended` where training pays, else `frozen`.

    python main.py learn MODEL_DIR FOLDER

It chooses again for each addition, by the device and the number of images, and keeps the training
only if held-out images do better for it.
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
