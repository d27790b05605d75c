"""HC2D on your own images: it trains DINOv2's last block, and stores 1,000 of the images.

    python main.py learn MODEL_DIR FOLDER --config=hc2d

On a CPU it is far slower than `frozen`, which trains nothing.
"""

from ml_collections import ConfigDict

from clvit.config import load_config


def get_config() -> ConfigDict:
    config = load_config("recommended")
    # Replay keeps the trained head calibrated, so no class statistics are needed.
    config.update(method="hc2d", head="concatenated")
    config.model.embedding = "class"
    config.train.update(head_start="random", temperature=30, head_rate_factor=1000)
    config.train.update(schedule="step", weight_decay=5e-5)
    config.memory.size = 1000
    # The phases are all the training, which suits a pretrained encoder.
    config.hc2d.update(placement="only", base_loss="classification", lambda_unit="absolute")
    config.hc2d.update(lambda_ind=40, lambda_pos=3, lambda_neg=4)
    config.hc2d.views = config.balance.views = 1
    for phase in (config.hc2d.separate, config.hc2d.consolidate, config.balance):
        phase.update(epochs=10, learning_rate=1e-5, schedule="cosine")
    return config
