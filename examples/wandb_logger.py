"""Sends the demo's metrics to Weights & Biases. It needs `pip install wandb`, and is a config."""

import wandb
from ml_collections import ConfigDict

from clvit.config import load_config


def get_config() -> ConfigDict:
    """Returns the demo. Its logger is called once, and returns what takes each dict of metrics."""
    config = load_config("demo")
    config.logger = lambda values: wandb.init(project="clvit", config=values).log
    return config
