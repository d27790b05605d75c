"""The mathematics of HC2D: two-phase attention distillation for continual learning.

Equation numbers are those of "HC2D: Attention-Based Two-Phase Distillation for Transformer
Continual Learning". This folder works when copied alone; it needs jax, optax, numpy and jaxtyping.
"""

from ._attention import asymmetric_loss, introspection_loss, positive_loss, top_mass_mask
from ._herding import herd
from ._objectives import consolidation_loss, separation_loss
from ._queries import query_attention

__all__ = [
    "asymmetric_loss",
    "consolidation_loss",
    "herd",
    "introspection_loss",
    "positive_loss",
    "query_attention",
    "separation_loss",
    "top_mass_mask",
]
