"""ARCL-ViT, continual learning by masking attention's gradients. Start at `paired_optimizer`.

Equation numbers are those of "Attention Retention for Continual Learning with Vision Transformers"
(Lu et al., 2026). This folder works alone; it needs jax, optax, numpy, einops and
jaxtyping. The adapters `arcl_jax.linen` and `arcl_jax.nnx` also need Flax.
"""

from ._attention import paired_attention, retained_attention, retained_attention_qkv
from ._lanes import paired_value_and_grad
from ._masks import MaskMean, attention_drift, image_masks, rollout, threshold, update_mask_mean
from ._optimizer import accumulate_paired_gradients, paired_optimizer
from ._protection import protected_attention
from ._transform import scale_by_gradient_ratio

__all__ = [
    "MaskMean",
    "accumulate_paired_gradients",
    "attention_drift",
    "image_masks",
    "paired_attention",
    "paired_optimizer",
    "paired_value_and_grad",
    "protected_attention",
    "retained_attention",
    "retained_attention_qkv",
    "rollout",
    "scale_by_gradient_ratio",
    "threshold",
    "update_mask_mean",
]
