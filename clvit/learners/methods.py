"""The learner of each `method`."""

from collections.abc import Callable
from typing import NamedTuple

from clvit.learners.arcl import ARCL
from clvit.learners.base import Learner, Setup
from clvit.learners.dytox import DyTox
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.hc2d import HC2D
from clvit.learners.replay import Replay
from clvit.learners.rivals.ranpac import AdaptFirstTask
from clvit.learners.task_heads import Frozen, SeqFT


class Method(NamedTuple):
    """How to make a learner, and which it reads of the keys that only some methods read."""

    make: Callable[[Setup], Learner]
    keys: tuple[str, ...] = ()


_REPLAY = ("memory.", "balance.")
# Reports keep this order, in which each method follows the one that it adds to.
METHODS = {
    "finetune": Method(Finetune),
    "replay": Method(Replay, _REPLAY),
    "hc2d": Method(lambda setup: HC2D(Replay(setup)), (*_REPLAY, "hc2d.")),
    "dytox": Method(DyTox, (*_REPLAY, "dytox.")),
    "dytox_hc2d": Method(lambda setup: HC2D(DyTox(setup)), (*_REPLAY, "dytox.", "hc2d.")),
    "frozen": Method(Frozen, ("frozen.",)),
    "ranpac": Method(AdaptFirstTask, ("average.",)),
    "seq_ft": Method(SeqFT, ("average.",)),
    "arcl": Method(ARCL, ("average.", "arcl.")),
    "joint": Method(Joint),
}


def make_learner(setup: Setup) -> Learner:
    """Returns the config's own learner, or else that of its method."""
    return (setup.config.learner or METHODS[setup.config.method].make)(setup)
