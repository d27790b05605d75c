"""The methods. Each says which stages a task has, and what is kept afterwards."""

from collections.abc import Callable

from clvit.learners.base import Learner, Setup
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.hc2d import HC2D
from clvit.learners.replay import Replay

__all__ = ["METHODS", "Learner", "Setup"]

METHODS: dict[str, Callable[[Setup], Learner]] = {
    "finetune": Finetune,
    "replay": Replay,
    "hc2d": lambda setup: HC2D(setup, Replay(setup)),
    "joint": Joint,
}
