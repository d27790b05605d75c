"""Classifier heads that are fitted to embeddings after training. Start at `base.py`."""

from ml_collections import ConfigDict

from clvit.heads.aligned import Aligned
from clvit.heads.anacp import AnaCP
from clvit.heads.base import Head
from clvit.heads.class_mean import ClassMean
from clvit.heads.concatenated import Concatenated
from clvit.heads.cosine import Cosine
from clvit.heads.discriminant import Discriminant
from clvit.heads.fecam import FeCAM
from clvit.heads.ranpac import RanPAC
from clvit.heads.refined import Refined
from clvit.heads.wide import Wide
from clvit.storage.network import Network

_ALL: tuple[type[Head], ...] = (
    Concatenated,
    Refined,
    Aligned,
    ClassMean,
    Discriminant,
    Cosine,
    Wide,
    RanPAC,
    FeCAM,
    AnaCP,
)
HEADS = {head.name: head for head in _ALL}


def wanted(config: ConfigDict) -> list[str]:
    """Returns the names of the heads that a run is scored with, starting with `config.head`."""
    return [*dict.fromkeys([config.head, *config.other_heads])]


def build(config: ConfigDict, network: Network) -> list[Head]:
    """Returns an instance of each head that `wanted` names."""
    return [HEADS[name](config, network) for name in wanted(config)]
