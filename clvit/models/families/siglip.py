"""SigLIP's image tower (Zhai et al., 2023). It has no class token: a probe pools the patches."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import PyTree

from clvit.models import layers, layouts, self_attention, vit
from clvit.models.checkpoint import Checkpoint, Link
from clvit.models.families import clip
from clvit.models.families.family import Export, Family
from clvit.models.layers import ClassAttention, Features, Seeds, Tokens, small_normal


class Spec(vit.Spec):
    """A ViT with no `class_token`."""


class Pool(nn.Module):
    """One learned query attends to the patches, and an MLP follows."""

    spec: Spec

    @nn.compact
    def __call__(self, patches: Tokens) -> tuple[Features, ClassAttention]:
        spec, batch = self.spec, len(patches)
        probe = self.param("probe", small_normal, (spec.width,))
        kernel = self.param("kernel", small_normal, (spec.width, 3 * spec.width))
        bias = self.param("bias", nn.initializers.zeros, (3 * spec.width,))
        tokens = jnp.concatenate([jnp.tile(probe[None, None], (batch, 1, 1)), patches], axis=1)
        inputs = tokens.astype(spec.dtype), kernel.astype(spec.dtype), bias.astype(spec.dtype)
        query, key, value = self_attention.project(*inputs, heads=spec.heads, queries=1)
        attention = nn.softmax(self_attention.scores(query, key[:, 1:]))
        mixed = attention.astype(value.dtype) @ value[:, 1:].swapaxes(1, 2)
        out = layers.dense(spec.width, dtype=spec.dtype, name="out")
        x = out(mixed.reshape(batch, spec.width)).astype(jnp.float32)
        normed = nn.LayerNorm(epsilon=spec.epsilon, dtype=spec.dtype, name="norm")(x)
        return x + vit.mlp(spec)(normed), attention.swapaxes(1, 2)


class Readout(nn.Module):
    """The last block, the final norm and attention pooling, which replaces the class token."""

    spec: Spec

    @nn.compact
    def __call__(self, tokens: Tokens, seeds: Seeds = None) -> tuple[Features, ClassAttention]:
        block = vit.Block(self.spec, self.spec.depth - 1, name="block")
        rows, _ = block(tokens.reshape(-1, self.spec.width), len(tokens))
        normed = nn.LayerNorm(epsilon=self.spec.epsilon, name="norm")(rows)
        return Pool(self.spec, name="pool")(normed.reshape(tokens.shape))


def load(checkpoint: Checkpoint, image_size: int) -> tuple[Spec, PyTree]:
    """Reads the image tower."""
    clip.open_tower(checkpoint)
    sizes = clip.LAYOUT.sizes(checkpoint, epsilon=1e-6, hidden_act="gelu_pytorch_tanh")
    spec = Spec(**sizes, layer_scale=False, class_token=False)
    side = layouts.patches_per_side(checkpoint, spec, image_size)
    links = _links(spec, layouts.stored_side(checkpoint, clip.POSITIONS, 2))
    return spec, layouts.resized(checkpoint.params(links, clip.UNUSED), side, layouts.bicubic)


def export(spec: Spec, image_size: int) -> Export:
    """Exports only the tower, because transformers' SigLIP classifier skips the pooling head."""
    config = layouts.config_of(spec, image_size) | {"intermediate_size": spec.hidden}
    config |= {"architectures": ["SiglipVisionModel"], "model_type": "siglip_vision_model"}
    return Export(config, _links(spec, image_size // spec.patch_size), clip.TOWER)


def _links(spec: Spec, side: int) -> list[Link]:
    width, pool, qkv = spec.width, "readout/pool", "head.attention.in_proj"
    return [
        *clip.LAYOUT.links(spec),
        Link("encoder/positions", (clip.POSITIONS,), (side**2, width), "n w -> n w"),
        Link(f"{pool}/probe", ("head.probe",), (1, 1, width), "1 1 w -> w"),
        Link(f"{pool}/kernel", (f"{qkv}_weight",), (3 * width, width), "o i -> i o"),
        Link(f"{pool}/bias", (f"{qkv}_bias",), (3 * width,)),
        *layouts.dense(f"{pool}/out/", ["head.attention.out_proj"], width, width),
        *layouts.norm(f"{pool}/norm", "head.layernorm", width),
        *layouts.dense(f"{pool}/mlp/up/", ["head.mlp.fc1"], width, spec.hidden),
        *layouts.dense(f"{pool}/mlp/down/", ["head.mlp.fc2"], spec.hidden, width),
    ]


FAMILY = Family(
    Spec, readout=Readout, model_types=("siglip", "siglip_vision_model"), load=load, export=export
)
