"""Which patches of an image spoke for a class, by integrated gradients (Sundararajan et al., 2017).

The path starts where every patch that enters the last block is the mean of them all, and ends at
the image's own tokens. Only that block runs again, so it costs a few predictions and not hundreds.
Of several backbones, it follows the first.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from clvit.classifier.predictor import Predictor
from clvit.data.examples import Pixels
from clvit.heads.base import HeadParams, Logits
from clvit.heads.statistics import Features
from clvit.models.classifier import Classifier, PixelBatch
from clvit.models.layers import Tokens

Patches = Float[np.ndarray, "side side"]

_STEPS = 8


class Evidence:
    """Weighs patches for one model, whose parameters go to the device once."""

    def __init__(self, predictor: Predictor):
        self._predictor, backbone = predictor, predictor.backbone
        self._arrays = jax.device_put((backbone.params, predictor.served))
        self._weigh = jax.jit(functools.partial(_weighed, backbone.model, predictor.head.logits))

    def of(
        self, pixels: Pixels, embedding: Float[np.ndarray, " width"], label: str
    ) -> tuple[Patches, Patches]:
        """Returns each patch's evidence for the label, and the last block's attention to it.

        Evidence is what a patch adds to the label's logit, less the mean of the others'. In all it
        is what the image has over one whose patches are alike.
        """
        predictor = self._predictor
        is_own = np.array(predictor.names) == label
        logits = predictor.head.logits(predictor.served, embedding[None].astype(float))[0]
        contrast = np.where(is_own, 0, -1 / max((~is_own).sum(), 1))
        contrast[np.where(is_own, logits, -np.inf).argmax()] = 1  # A merged class has several.
        evidence, by_token = jax.device_get(self._weigh(*self._arrays, pixels[None], contrast))
        # Of DyTox's task tokens, only one bears on the answer: without it, the logit moves.
        is_kept = ~np.repeat(np.eye(len(by_token), dtype=bool), len(embedding) // len(by_token), 1)
        moves = predictor.head.logits(predictor.served, is_kept * embedding[None]) - logits[None]
        return evidence, by_token[np.abs(moves[:, contrast.argmax()]).argmax()]


def embedded(model: Classifier, params: PyTree, pixels: PixelBatch, tokens: Tokens) -> Array:
    """Returns `model.embed(pixels)`, had the encoder given the last block these `tokens`."""

    def replace(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_first_encoder = context.method_name == "encode" and not context.module.path
        return tokens if is_first_encoder else call(*args, **kwargs)

    with nn.intercept_methods(replace):
        return model.using(params).embed(pixels)


def _weighed(
    model: Classifier,
    logits: Callable[[HeadParams, Features], Logits],
    params: PyTree,
    served: HeadParams,
    pixels: PixelBatch,
    contrast: Float[Array, " columns"],
) -> tuple[Float[Array, "side side"], Float[Array, "readers side side"]]:
    side = model.image_size // model.encoder.spec.patch_size
    tokens = model.using(params).encode(pixels)
    prefix, patches = jnp.split(tokens, [tokens.shape[1] - side**2], axis=1)
    detail = patches - patches.mean(axis=1, keepdims=True)

    def margin(shares: Float[Array, " patches"]) -> Float[Array, ""]:
        faded = patches - (1 - shares[None, :, None]) * detail
        embedding: Any = embedded(model, params, pixels, jnp.concatenate([prefix, faded], axis=1))
        return logits(served, embedding)[0] @ contrast

    midpoints = jnp.tile((jnp.arange(_STEPS)[:, None] + 0.5) / _STEPS, (1, side**2))
    evidence = jax.lax.map(jax.grad(margin), midpoints).mean(axis=0)
    attention = model.using(params).readout(tokens)[1][0].mean(axis=1)
    return evidence.reshape(side, side), attention.reshape(-1, side, side)
