"""A class token and learned positions: transformers' ViT, DINO and DINOv2, and timm's plain ViT."""

import dataclasses
import re
from typing import Any

from jaxtyping import PyTree

from clvit.models import layouts, vit
from clvit.models.checkpoint import Checkpoint, Link
from clvit.models.families.family import Export, Family
from clvit.models.layouts import Layout

_VIT = Layout(
    embed="embeddings.patch_embeddings.projection",
    norm="layernorm",
    block="encoder.layer",
    norm1="layernorm_before",
    qkv=tuple(f"attention.attention.{name}" for name in ("query", "key", "value")),
    out="attention.output.dense",
    norm2="layernorm_after",
    up=("intermediate.dense",),
    down="output.dense",
)
_DINOV2 = dataclasses.replace(_VIT, norm1="norm1", norm2="norm2", up=("mlp.fc1",), down="mlp.fc2")
_SWIGLU = dataclasses.replace(_DINOV2, up=("mlp.weights_in",), down="mlp.weights_out")
_TIMM = dataclasses.replace(
    _DINOV2,
    embed="patch_embed.proj",
    norm="norm",
    block="blocks",
    qkv=("attn.qkv",),
    out="attn.proj",
    scales=("ls1.gamma", "ls2.gamma"),
)
POSITIONS = "embeddings.position_embeddings"
UNUSED = ("pooler.dense.*", "classifier.*", "embeddings.mask_token")
# Some of timm's models have a plain ViT's tensors and compute something else, so only these load.
_TIMM_NAMES = re.compile(
    r"(vit|deit)_(tiny|small|base|large|huge|giant|gigantic)_patch\d+_(\d+|dinov2)"
    r"(_(in21k|dino|sam))?"
)
_TIMM_ARGUMENTS = re.compile(
    "img_size|patch_size|embed_dim|depth|num_heads|mlp_ratio|init_values|qkv_bias|act_layer"
    "|num_classes|dynamic_img_size|.*drop.*rate"
)


def load(checkpoint: Checkpoint, image_size: int) -> tuple[vit.Spec, PyTree]:
    """Reads a ViT or a DINOv2 in transformers' format, or a plain ViT in timm's."""
    if "model_type" not in checkpoint.config:
        return _load_timm(checkpoint, image_size)
    checkpoint.strip(f"{checkpoint.config['model_type']}.")
    if checkpoint.config["model_type"] == "dinov2":
        spec = vit.Spec(**dinov2_sizes(checkpoint))
    else:
        spec = vit.Spec(**_VIT.sizes(checkpoint, epsilon=1e-12), layer_scale=False)
    side = layouts.patches_per_side(checkpoint, spec, image_size)
    stored = links(spec, layouts.stored_side(checkpoint, POSITIONS, 3))
    params = checkpoint.params(stored, UNUSED, absent_biases(checkpoint))
    return spec, layouts.resized(params, side, layouts.bicubic)


def dinov2_sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the spec of a DINOv2. The giant one has SwiGLU, whatever its `hidden_act` says."""
    is_gated = checkpoint.config.get("use_swiglu_ffn", False)
    sizes = (_SWIGLU if is_gated else _DINOV2).sizes(checkpoint, epsilon=1e-6)
    gating = {"gated": True, "activation": "silu"} if is_gated else {}
    return sizes | gating | {"layer_scale": True}


def absent_biases(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Returns the patterns of the biases that its config leaves out."""
    if checkpoint.config.get("qkv_bias", True):
        return ()
    return "*.attention.attention.*.bias", "*.attn.qkv.bias"


def links(spec: vit.Spec, side: int) -> list[Link]:
    """Returns the links to transformers' tensors, among which only DINOv2 has layer scales."""
    layout = _SWIGLU if spec.gated else _DINOV2 if spec.layer_scale else _VIT
    return [*layout.links(spec), *_tokens("embeddings.cls_token", POSITIONS, spec, side)]


def export(spec: vit.Spec, image_size: int) -> Export | None:
    """Returns transformers' image classifier."""
    config, stored = layouts.config_of(spec, image_size), links(spec, image_size // spec.patch_size)
    if not spec.layer_scale:
        config |= {"architectures": ["ViTForImageClassification"], "model_type": "vit"}
        return Export(config | {"intermediate_size": spec.hidden}, stored, "vit.")
    # DINOv2 states its MLP's width as a whole ratio, of which SwiGLU takes two thirds.
    for ratio in range(1, 17):
        hidden = ratio * spec.width
        if spec.hidden == ((2 * hidden // 3 + 7) // 8 * 8 if spec.gated else hidden):
            config |= {"architectures": ["Dinov2ForImageClassification"], "model_type": "dinov2"}
            config |= {"mlp_ratio": ratio, "use_swiglu_ffn": spec.gated}
            blanks: dict[str, tuple[int, ...]] = {"embeddings.mask_token": (1, spec.width)}
            return Export(config, stored, "dinov2.", blanks, head_inputs=2)
    return None


def _tokens(class_token: str, grid: str, spec: vit.Spec, side: int) -> list[Link]:
    return [
        Link("encoder/class_token", (class_token,), (1, 1, spec.width), "1 1 w -> w"),
        Link("encoder/positions", (grid,), (1, 1 + side**2, spec.width), "1 n w -> n w"),
    ]


def _load_timm(checkpoint: Checkpoint, image_size: int) -> tuple[vit.Spec, PyTree]:
    checkpoint.config = _as_transformers_config(checkpoint)
    has_scales = any(name.endswith(_TIMM.scales) for name in checkpoint.left)
    spec = vit.Spec(**_TIMM.sizes(checkpoint, epsilon=1e-6), layer_scale=has_scales)
    side = layouts.patches_per_side(checkpoint, spec, image_size)
    own = _tokens("cls_token", "pos_embed", spec, layouts.stored_side(checkpoint, "pos_embed", 3))
    unused = "head.*", "pre_logits.*", "mask_token", "masked_embed"
    params = checkpoint.params([*_TIMM.links(spec), *own], unused, absent_biases(checkpoint))
    return spec, layouts.resized(params, side, layouts.antialiased_bicubic)


def _as_transformers_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Infers the sizes from the tensors, because timm's config omits them and may be missing."""
    config = checkpoint.config
    name, arguments = config.get("architecture", ""), config.get("model_args", {})
    if name and not _TIMM_NAMES.fullmatch(name):
        raise checkpoint.refusal(f"is timm's {name}")
    if others := [key for key in arguments if not _TIMM_ARGUMENTS.fullmatch(key)]:
        raise checkpoint.refusal(f"changes timm's ViT by {others[0]}")
    if config.get("global_pool", "token") != "token":
        raise checkpoint.refusal("does not read its features from the class token")
    # Heads are 64 wide, except that the huge and larger sizes all have 16 of them.
    is_huge = re.search("huge|giant|gigantic", name) and "dinov2" not in name
    width = checkpoint.shape(f"{_TIMM.embed}.weight", 4)[0]
    blocks = [
        int(found[1]) for key in checkpoint.left if (found := re.match(r"blocks\.(\d+)", key))
    ]
    return {
        "num_attention_heads": arguments.get("num_heads", 16 if is_huge else max(1, width // 64)),
        "num_hidden_layers": 1 + max(blocks, default=0),
        "hidden_act": arguments.get("act_layer", "gelu"),
        "qkv_bias": arguments.get("qkv_bias", True),
        "image_size": arguments.get("img_size", 0),
    }


# timm's configs state no model type.
FAMILY = Family(vit.Spec, model_types=("vit", "dinov2", ""), load=load, export=export)
