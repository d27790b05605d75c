"""Classifier heads that are fitted to embeddings after training. Start at `base.py`."""

from ml_collections import ConfigDict

from clvit.heads.aligned import Aligned
from clvit.heads.anacp import AnaCP
from clvit.heads.auto import Auto
from clvit.heads.base import Head, LinearHead
from clvit.heads.class_mean import ClassMean
from clvit.heads.concatenated import Concatenated
from clvit.heads.cosine import Cosine
from clvit.heads.discriminant import Discriminant
from clvit.heads.fecam import FeCAM
from clvit.heads.moments import MomentsHead
from clvit.heads.own import SavedOwnHead
from clvit.heads.ranpac import RanPAC
from clvit.heads.refined import Refined
from clvit.heads.wide import Wide
from clvit.storage.network import Network

__all__ = ["Head", "LinearHead", "MomentsHead"]  # What a config's own head builds on.

_ALL: tuple[type[Head], ...] = (
    Concatenated,
    Refined,
    Aligned,
    ClassMean,
    Discriminant,
    Cosine,
    Auto,
    Wide,
    RanPAC,
    FeCAM,
    AnaCP,
)
HEADS = {head.name: head for head in _ALL}


def kind_of(head: str | type[Head]) -> type[Head]:
    """Returns the class of a config's `head`. A saved model has only the name of a config's own."""
    return HEADS.get(head, SavedOwnHead) if isinstance(head, str) else head


def kinds(config: ConfigDict) -> list[type[Head]]:
    """Returns the heads that a run is scored with, starting with `config.head`."""
    return [*dict.fromkeys(map(kind_of, [config.head, *config.other_heads]))]


def wanted(config: ConfigDict) -> list[str]:
    """Returns the names of the config's `kinds`."""
    return [kind.name for kind in kinds(config)]


def build(config: ConfigDict, network: Network) -> list[Head]:
    """Returns an instance of each of the config's `kinds`."""
    return [kind(config, network) for kind in kinds(config)]
