"""Converts between a Flax classifier and its description as plain data, a `Network`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from clvit import hardware
from clvit.errors import UserError
from clvit.models import adapters, classifier, convit, families, self_attention, task_tokens
from clvit.models.classifier import Classifier, Head
from clvit.models.pretrained import Pretrained
from clvit.storage.network import Network

# Spec fields that are not stored as sizes: compute options, and adapters, which are stored apart.
_NOT_SIZES = ("dtype", "attention", "fused_attention", "remat", "adapters")
CIFAR_STATISTICS = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)


def resolve_precision(precision: str) -> str:
    """Turns "auto" into bfloat16 on an accelerator that has it, and otherwise into float32."""
    if precision != "auto":
        return precision
    return "bfloat16" if hardware.prefers_bfloat16() else "float32"


def initial(model: ConfigDict, columns: int, pretrained: Pretrained | None = None) -> Network:
    """Describes the `pretrained` backbone, or else the ConViT of a config's `model` subtree."""
    if pretrained:
        kind, spec = families.kind_of(pretrained.spec), _sizes(pretrained.spec)
    else:
        names = (one.name for one in dataclasses.fields(convit.Spec) if one.name not in _NOT_SIZES)
        kind, spec = "convit", {name: model[name] for name in names}
    mean, std = _normalisation(model, pretrained)
    weights = pretrained.pinned if pretrained else ""
    is_joined = _joins_patches(model.embedding, pretrained)
    others = tuple(initial(model, 0, other) for other in (pretrained.others if pretrained else ()))
    size = model.image_size
    return Network(kind, spec, columns, size, mean, std, (), weights, is_joined, others=others)


def _normalisation(model: ConfigDict, pretrained: Pretrained | None) -> list[tuple[float, ...]]:
    """The config's mean and deviation win over the checkpoint's."""
    mean, std = (pretrained.mean, pretrained.std) if pretrained else CIFAR_STATISTICS
    mean, std = model.mean or mean, model.std or std
    if not (mean and std):
        raise UserError(
            f"{model.weights} does not state how its images are normalised. Set model.mean and "
            "model.std. ImageNet's are 0.485,0.456,0.406 and 0.229,0.224,0.225."
        )
    return [tuple(map(float, values)) for values in (mean, std)]


def _joins_patches(embedding: str, pretrained: Pretrained | None) -> bool:
    has_class_token = bool(pretrained and pretrained.spec.class_token)
    if embedding == "joined" and not has_class_token:
        raise UserError("model.embedding=joined needs a pretrained ViT with a class token.")
    # Layer scales mark DINOv2 and its successors, whose patch tokens were trained to be read.
    is_dino = bool(pretrained and pretrained.spec.layer_scale)
    return embedding == "joined" or (embedding == "auto" and has_class_token and is_dino)


def describe(model: Classifier) -> Network:
    """Returns all that `build` needs."""
    spec, head = model.encoder.spec, model.head
    if getattr(spec, "attention", self_attention.plain) is not self_attention.plain:
        raise UserError(
            "A model with an attention routine of its own cannot be saved, because a saved model "
            "names no code.\nUse the routine inside the loss alone, as ARCL does, or an adapter."
        )
    task_sizes = tuple(head.task_sizes) if isinstance(head, task_tokens.Heads) else ()
    return Network(
        kind=families.kind_of(spec),
        spec=_sizes(spec),
        columns=head.classes if isinstance(head, Head) else sum(task_sizes),
        image_size=model.image_size,
        mean=tuple(model.mean),
        std=tuple(model.std),
        task_tokens=task_sizes,
        weights=model.weights,
        is_joined=model.is_joined,
        adapters=tuple(map(adapters.describe, model.adapters)),
        others=tuple(map(describe, model.others)),
    )


def _sizes(spec: Any) -> dict[str, Any]:
    """Omits fields at their defaults, so adding a spec field changes no stored description."""
    fields = (field for field in dataclasses.fields(spec) if field.name not in _NOT_SIZES)
    return {f.name: value for f in fields if (value := getattr(spec, f.name)) != f.default}


def build(network: Network, precision: str) -> Classifier:
    """Makes the model of a description: one from `initial`, or one that `describe` saved."""
    if not (family := families.FAMILIES.get(network.kind)):
        raise UserError(f"This clvit has no {network.kind} backbone. Upgrade clvit.")
    spec = family.spec(**network.spec, dtype=jnp.dtype(resolve_precision(precision)))
    model = Classifier(
        family.encoder(spec),
        family.readout(spec),
        Head(spec.width, network.columns, family.head_norm),
        network.image_size,
        network.mean,
        network.std,
        network.weights,
        network.is_joined,
        tuple(build(other, precision) for other in network.others),
    )
    model = adapters.with_adapters(model, *map(adapters.build, network.adapters))
    sizes = network.task_tokens
    return classifier.with_task_tokens(model, sizes) if sizes else model
