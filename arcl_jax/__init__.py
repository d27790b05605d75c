"""ARCL-ViT, continual learning by masking attention's gradients. Start at `paired_optimizer`.

Equation numbers are those of "Attention Retention for Continual Learning with Vision Transformers"
(Lu et al., 2026). This folder works alone; it needs jax, optax, numpy, einops and
jaxtyping. The adapters `arcl_jax.linen` and `arcl_jax.nnx` also need Flax.
"""

from ._lanes import paired_value_and_grad
from ._masks import MaskMean, image_masks, update_mask_mean
from ._optimizer import paired_optimizer
from ._pairs import PairedGradient
from ._probes import paired_attention
from ._protection import protected_attention
from ._rollout import attention_drift, rollout
from ._thresholds import threshold

__all__ = [
    "MaskMean",
    "PairedGradient",
    "attention_drift",
    "image_masks",
    "paired_attention",
    "paired_optimizer",
    "paired_value_and_grad",
    "protected_attention",
    "rollout",
    "threshold",
    "update_mask_mean",
]
