"""Learns each task in low-rank adapters (Hu et al., 2022), and leaves the pretrained weights alone.

python main.py --config=examples/lora.py
"""

import dataclasses

from ml_collections import ConfigDict

from clvit.config import load_config
from clvit.learners import SeqFT, Setup
from clvit.models import LoRA, with_adapters


class SeqLoRA(SeqFT):
    """Seq-FT in which one LoRA, shared by all tasks, trains in place of the backbone."""

    def __init__(self, setup: Setup):
        # The adapter becomes part of the saved model, so predicting needs nothing from this file.
        model = with_adapters(setup.model, LoRA(rank=8, targets=("query", "value")))
        super().__init__(dataclasses.replace(setup, model=model))
        self.trains = ("*/adapters/*", "slot/*")  # The slot is the task's own head.


def get_config() -> ConfigDict:
    """Returns CIFAR-100 on a small DINOv2, at a size that suits a CPU."""
    config = load_config("arcl_cifar:cpu")
    config.learner = SeqLoRA
    config.train.update(learning_rate=1e-3, head_rate_factor=10)  # Not tuned.
    return config
