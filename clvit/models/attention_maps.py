"""Collects every layer's attention into one array, for any backbone."""

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, PyTree

from clvit.models.classifier import Classifier, PixelBatch, single_backbone
from clvit.models.families import convit_bank


def attention_maps(
    model: Classifier, params: PyTree, pixels: PixelBatch, per_head: bool = False
) -> Float[Array, "batch layers heads tokens tokens"]:
    """Returns the probabilities, class token first. Unless `per_head`, heads are averaged."""
    if isinstance(spec := model.encoder.spec, convit_bank.Spec):  # Average over its backbones.
        single, params = single_backbone(model), jax.tree.map(jnp.asarray, params)
        return jax.vmap(
            lambda k: attention_maps(single, convit_bank.backbone(params, k), pixels, per_head)
        )(jnp.arange(spec.backbones)).mean(0)
    _, sown = model.apply({"params": params}, pixels, method="features", mutable="intermediates")
    flat = traverse_util.flatten_dict(sown["intermediates"])
    # The encoder's blocks by number, and then the readout.
    layers = [
        flat[path][0] for path in sorted(flat, key=lambda path: (path[0], len(path[1]), path[1]))
    ]
    if layers[-1].shape != layers[0].shape:
        layers = _with_class_token(layers[:-1], layers[-1][:, 0])
    return jnp.stack(
        [layer if per_head else layer.mean(1, keepdims=True) for layer in layers], axis=1
    )


def _with_class_token(
    among_patches: list[Float[Array, "batch heads patches patches"]],
    of_class_token: Float[Array, "batch heads tokens"],
) -> list[Float[Array, "batch heads tokens tokens"]]:
    """Pads ConViT's attention to all tokens. A token that a block skips attends to itself."""
    batch, heads, tokens = of_class_token.shape
    identity = jnp.broadcast_to(jnp.eye(tokens), (batch, heads, tokens, tokens))
    return [
        *(identity.at[..., 1:, 1:].set(layer) for layer in among_patches),
        identity.at[:, :, 0].set(of_class_token),
    ]
