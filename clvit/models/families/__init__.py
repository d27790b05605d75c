"""The backbone architectures and their checkpoint formats. Start at `family.py`."""

from typing import Any

from clvit.models import convit
from clvit.models.families import clip, convit_bank, dinov2_registers, dinov3, plain_vit, siglip
from clvit.models.families.family import Family

FAMILIES = {
    "convit": Family(convit.Spec, convit.Encoder, convit.Readout, head_norm=True, task_tokens=True),
    "convit_bank": convit_bank.FAMILY,
    "vit": plain_vit.FAMILY,
    "dinov2_registers": dinov2_registers.FAMILY,
    "dinov3": dinov3.FAMILY,
    "clip": clip.FAMILY,
    "siglip": siglip.FAMILY,
}


def kind_of(spec: Any) -> str:
    """Returns the name of a spec's family."""
    return next(kind for kind, family in FAMILIES.items() if type(spec) is family.spec)


def of(spec: Any) -> Family:
    """Returns a spec's family."""
    return FAMILIES[kind_of(spec)]
