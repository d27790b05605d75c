"""The methods. Each says which stages a task has, and what is kept afterwards."""

from collections.abc import Callable

from clvit.learners.arcl import ARCL
from clvit.learners.base import Learner, Setup
from clvit.learners.dytox import DyTox
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.hc2d import HC2D
from clvit.learners.replay import Replay
from clvit.learners.task_heads import Frozen, SeqFT

__all__ = ["HC2D", "METHODS", "Finetune", "Learner", "Replay", "Setup"]

METHODS: dict[str, Callable[[Setup], Learner]] = {
    "finetune": Finetune,
    "replay": Replay,
    "hc2d": lambda setup: HC2D(Replay(setup)),
    "dytox": DyTox,
    "dytox_hc2d": lambda setup: HC2D(DyTox(setup)),
    "arcl": ARCL,
    "seq_ft": SeqFT,
    "frozen": Frozen,
    "joint": Joint,
}
