"""The learner of each `method`."""

from collections.abc import Callable
from typing import NamedTuple

from clvit.learners.arcl import ARCL
from clvit.learners.base import Learner, Setup
from clvit.learners.dytox import DyTox
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.hc2d import HC2D
from clvit.learners.replay import Replay
from clvit.learners.rivals.bic import BiC
from clvit.learners.rivals.coda_prompt import CodaPrompt
from clvit.learners.rivals.der import DER
from clvit.learners.rivals.derpp import DERPlusPlus
from clvit.learners.rivals.dualprompt import DualPrompt
from clvit.learners.rivals.e2_lora import E2LoRA
from clvit.learners.rivals.er_ace import ERACE
from clvit.learners.rivals.ewc import EWC
from clvit.learners.rivals.icarl import ICaRL
from clvit.learners.rivals.inflora import InfLoRA
from clvit.learners.rivals.l2p import L2P
from clvit.learners.rivals.lwf import LwF
from clvit.learners.rivals.ranpac import AdaptFirstTask
from clvit.learners.rivals.sd_lora import SDLoRA
from clvit.learners.rivals.slca import SLCA
from clvit.learners.rivals.wa import WA
from clvit.learners.task_heads import Frozen, SeqFT


class Method(NamedTuple):
    """A learner's constructor, and the prefixes of the method-specific config keys it reads."""

    make: Callable[[Setup], Learner]
    keys: tuple[str, ...] = ()


_REPLAY = ("memory.", "balance.")
# Reports list the methods in this order, in which each follows the method that it extends.
METHODS = {
    "finetune": Method(Finetune),
    "replay": Method(Replay, _REPLAY),
    "hc2d": Method(lambda setup: HC2D(Replay(setup)), (*_REPLAY, "hc2d.")),
    "dytox": Method(DyTox, (*_REPLAY, "dytox.")),
    "dytox_hc2d": Method(lambda setup: HC2D(DyTox(setup)), (*_REPLAY, "dytox.", "hc2d.")),
    "lwf": Method(LwF, ("lwf.",)),
    "ewc": Method(EWC, ("ewc.",)),
    "icarl": Method(ICaRL, ("memory.", "icarl.")),
    "wa": Method(WA, ("memory.", "wa.")),
    "bic": Method(BiC, ("memory.", "bic.")),
    "der": Method(DER, (*_REPLAY, "der.")),
    "derpp": Method(DERPlusPlus, ("memory.", "derpp.")),
    "er_ace": Method(ERACE, ("memory.",)),
    "frozen": Method(Frozen, ("frozen.",)),
    "ranpac": Method(AdaptFirstTask, ("average.",)),
    "seq_ft": Method(SeqFT, ("average.",)),
    "arcl": Method(ARCL, ("average.", "arcl.")),
    "slca": Method(SLCA, ("average.", "slca.")),
    "l2p": Method(L2P, ("average.", "l2p.")),
    "dualprompt": Method(DualPrompt, ("dualprompt.",)),
    "coda_prompt": Method(CodaPrompt, ("coda_prompt.",)),
    "inflora": Method(InfLoRA, ("inflora.",)),
    "sd_lora": Method(SDLoRA, ("sd_lora.",)),
    "e2_lora": Method(E2LoRA, ("e2_lora.", "slca.")),
    "joint": Method(Joint),
}


def make_learner(setup: Setup) -> Learner:
    """Returns the config's own learner, or else that of its method."""
    return (setup.config.learner or METHODS[setup.config.method].make)(setup)
