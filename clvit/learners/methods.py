"""The learner of each `method`."""

from collections.abc import Callable

from clvit.learners.arcl import ARCL
from clvit.learners.base import Learner, Setup
from clvit.learners.dytox import DyTox
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.hc2d import HC2D
from clvit.learners.replay import Replay
from clvit.learners.task_heads import Frozen, SeqFT

# Reports keep this order, in which each method follows the one that it adds to.
METHODS: dict[str, Callable[[Setup], Learner]] = {
    "finetune": Finetune,
    "replay": Replay,
    "hc2d": lambda setup: HC2D(Replay(setup)),
    "dytox": DyTox,
    "dytox_hc2d": lambda setup: HC2D(DyTox(setup)),
    "frozen": Frozen,
    "seq_ft": SeqFT,
    "arcl": ARCL,
    "joint": Joint,
}


def make_learner(setup: Setup) -> Learner:
    """Returns the config's own learner, or else that of its method."""
    return (setup.config.learner or METHODS[setup.config.method])(setup)
