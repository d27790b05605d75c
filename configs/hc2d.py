"""HC2D on your own images: it trains DINOv2's last block, and stores 1,000 of the images.

    python main.py learn MODEL_DIR FOLDER --config=hc2d

On a CPU it is far slower than `frozen`, which trains nothing.
"""

from ml_collections import ConfigDict

from clvit.config import photos_config


def get_config() -> ConfigDict:
    config = photos_config("hc2d")
    config.head = "concatenated"  # Replay keeps it right, where class statistics would go stale.
    return config
