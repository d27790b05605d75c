"""CLIP's image tower (Radford et al., 2021). Its features are those before the projection."""

from jaxtyping import PyTree

from clvit.models import layouts, vit
from clvit.models.checkpoint import Checkpoint, Link
from clvit.models.families.family import Export, Family

LAYOUT = layouts.Layout(
    embed="embeddings.patch_embedding",
    norm="post_layernorm",
    block="encoder.layers",
    norm1="layer_norm1",
    qkv=tuple(f"self_attn.{name}_proj" for name in "qkv"),
    out="self_attn.out_proj",
    norm2="layer_norm2",
    up=("mlp.fc1",),
    down="mlp.fc2",
)
TOWER, POSITIONS = "vision_model.", "embeddings.position_embedding.weight"
UNUSED = ("text_*", "visual_projection.*", "logit_*", "classifier.*", "*.position_ids")


class Spec(vit.Spec):
    """A ViT with `pre_norm`."""


def open_tower(checkpoint: Checkpoint) -> None:
    """Makes a checkpoint of both towers read as one of the image tower alone."""
    checkpoint.strip(TOWER)
    if not (config := checkpoint.config)["model_type"].endswith("_vision_model"):
        # Older files have a second config, which overrides the first.
        checkpoint.config = config.get("vision_config_dict") or config.get("vision_config") or {}


def load(checkpoint: Checkpoint, image_size: int) -> tuple[Spec, PyTree]:
    """Reads the image tower."""
    open_tower(checkpoint)
    sizes = LAYOUT.sizes(checkpoint, epsilon=1e-5, hidden_act="quick_gelu")
    spec = Spec(**sizes, layer_scale=False, pre_norm=True)
    side = layouts.patches_per_side(checkpoint, spec, image_size)
    params = checkpoint.params(_links(spec, layouts.stored_side(checkpoint, POSITIONS, 2)), UNUSED)
    return spec, layouts.resized(params, side, layouts.bicubic)


def export(spec: Spec, image_size: int) -> Export:
    """Exports only the tower, because transformers' CLIP classifier reads the patch tokens."""
    config = layouts.config_of(spec, image_size) | {"intermediate_size": spec.hidden}
    config |= {"architectures": ["CLIPVisionModel"], "model_type": "clip_vision_model"}
    return Export(config, _links(spec, image_size // spec.patch_size), TOWER)


def _links(spec: Spec, side: int) -> list[Link]:
    return [
        *LAYOUT.links(spec),
        *layouts.norm("encoder/pre_norm", "pre_layrnorm", spec.width),  # Misspelt in transformers.
        Link("encoder/class_token", ("embeddings.class_embedding",), (spec.width,)),
        Link("encoder/positions", (POSITIONS,), (1 + side**2, spec.width), "n w -> n w"),
    ]


FAMILY = Family(Spec, model_types=("clip", "clip_vision_model"), load=load, export=export)
