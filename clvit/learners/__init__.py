"""The methods. Each says which stages a task has, and what is kept afterwards."""

from collections.abc import Callable

from clvit.learners.arcl import ARCL
from clvit.learners.base import Learner, Setup
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.hc2d import HC2D
from clvit.learners.replay import Replay
from clvit.learners.task_heads import Frozen, SeqFT

__all__ = ["METHODS", "Learner", "Setup"]

METHODS: dict[str, Callable[[Setup], Learner]] = {
    "finetune": Finetune,
    "replay": Replay,
    "hc2d": lambda setup: HC2D(setup, Replay(setup)),
    "arcl": ARCL,
    "seq_ft": SeqFT,
    "frozen": Frozen,
    "joint": Joint,
}
