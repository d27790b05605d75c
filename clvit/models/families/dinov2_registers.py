"""DINOv2 with registers (Darcet et al., 2024): learned tokens after the class token."""

import dataclasses

from jaxtyping import PyTree

from clvit.models import layouts, vit
from clvit.models.checkpoint import Checkpoint, Link
from clvit.models.families import plain_vit
from clvit.models.families.family import Export, Family

_TYPE, _REGISTERS = "dinov2_with_registers", "embeddings.register_tokens"


class Spec(vit.Spec):
    """A ViT with `registers`."""


def load(checkpoint: Checkpoint, image_size: int) -> tuple[Spec, PyTree]:
    """Reads the backbone, or a classifier on it."""
    checkpoint.strip(f"{_TYPE}.")
    if not (registers := checkpoint.shape(_REGISTERS, 3)[1]):
        raise checkpoint.refusal(f"is a {_TYPE} model with no register")
    spec = Spec(**plain_vit.dinov2_sizes(checkpoint), registers=registers)
    side = layouts.patches_per_side(checkpoint, spec, image_size)
    links = _links(spec, layouts.stored_side(checkpoint, plain_vit.POSITIONS, 3))
    params = checkpoint.params(links, plain_vit.UNUSED, plain_vit.absent_biases(checkpoint))
    return spec, layouts.resized(
        params, side, layouts.antialiased_bicubic
    )  # Plain DINOv2 does not.


def export(spec: Spec, image_size: int) -> Export | None:
    """Returns transformers' image classifier."""
    if not (without := plain_vit.export(spec, image_size)):
        return None
    config = without.config | {
        "architectures": ["Dinov2WithRegistersForImageClassification"],
        "model_type": _TYPE,
        "num_register_tokens": spec.registers,
    }
    links = _links(spec, image_size // spec.patch_size)
    return dataclasses.replace(without, config=config, links=links, prefix=f"{_TYPE}.")


def _links(spec: Spec, side: int) -> list[Link]:
    shape = 1, spec.registers, spec.width
    registers = Link("encoder/registers", (_REGISTERS,), shape, "1 n w -> n w")
    return [*plain_vit.links(spec, side), registers]


FAMILY = Family(Spec, model_types=(_TYPE,), load=load, export=export)
