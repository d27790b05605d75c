"""DINOv3's ViT (Siméoni et al., 2025): registers, and rotary positions that fit any image size."""

import dataclasses

from jaxtyping import PyTree

from clvit.models import layouts, vit
from clvit.models.checkpoint import Checkpoint, Link
from clvit.models.families.family import Export, Family

_LAYOUT = layouts.Layout(
    embed="embeddings.patch_embeddings",
    norm="norm",
    block="layer",
    norm1="norm1",
    qkv=tuple(f"attention.{name}_proj" for name in "qkv"),
    out="attention.o_proj",
    norm2="norm2",
    up=("mlp.up_proj",),
    down="mlp.down_proj",
)
_GATED = dataclasses.replace(_LAYOUT, up=("mlp.gate_proj", "mlp.up_proj"))
_REGISTERS, _MASK = "embeddings.register_tokens", "embeddings.mask_token"
_BIASES = {  # By the config's key. Only the keys have none by default.
    "query_bias": "*.q_proj.bias",
    "key_bias": "*.k_proj.bias",
    "value_bias": "*.v_proj.bias",
    "proj_bias": "*.o_proj.bias",
    "mlp_bias": "*.mlp.*.bias",
}


class Spec(vit.Spec):
    """A ViT with `rope_theta`."""


def load(checkpoint: Checkpoint, image_size: int) -> tuple[Spec, PyTree]:
    """Reads the backbone."""
    checkpoint.strip("model.")
    config = checkpoint.config
    spec = Spec(
        **_LAYOUT.sizes(checkpoint, epsilon=1e-5, num_attention_heads=6),
        layer_scale=True,
        registers=checkpoint.shape(_REGISTERS, 3)[1],
        rope_theta=float(config.get("rope_theta", 100)),
        gated=config.get("use_gated_mlp", False),
    )
    layouts.patches_per_side(checkpoint, spec, image_size)
    zeros = [names for key, names in _BIASES.items() if not config.get(key, key != "key_bias")]
    return spec, checkpoint.params(_links(spec), (_MASK, _REGISTERS, "classifier.*"), zeros)


def export(spec: Spec, image_size: int) -> Export:
    """Returns the backbone. transformers has no classifier for it."""
    config = layouts.config_of(spec, image_size) | dict.fromkeys(_BIASES, True)
    config |= {
        "architectures": ["DINOv3ViTModel"],
        "model_type": "dinov3_vit",
        "intermediate_size": spec.hidden,
        "num_register_tokens": spec.registers,
        "rope_theta": spec.rope_theta,
        "use_gated_mlp": spec.gated,
    }
    blanks: dict[str, tuple[int, ...]] = {_MASK: (1, 1, spec.width)}
    if not spec.registers:
        blanks[_REGISTERS] = 1, 0, spec.width
    return Export(config, _links(spec), blanks=blanks)


def _links(spec: Spec) -> list[Link]:
    links = [*(_GATED if spec.gated else _LAYOUT).links(spec)]
    shape = 1, 1, spec.width
    links.append(Link("encoder/class_token", ("embeddings.cls_token",), shape, "1 1 w -> w"))
    if spec.registers:
        shape = 1, spec.registers, spec.width
        links.append(Link("encoder/registers", (_REGISTERS,), shape, "1 n w -> n w"))
    return links


FAMILY = Family(Spec, model_types=("dinov3_vit",), load=load, export=export)
