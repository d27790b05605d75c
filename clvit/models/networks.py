"""A classifier's architecture as plain data, from which a saved model is built again."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from clvit.errors import UserError
from clvit.models import adapters, classifier, convit, self_attention, task_tokens, vit
from clvit.models.classifier import Classifier, Head

Network = dict[str, Any]
# How a spec is computed is not stored, and its adapters are stored beside it.
_NOT_SIZES = ("dtype", "attention", "fused_attention", "remat", "adapters")


def resolve_precision(precision: str) -> str:
    """Turns "auto" into bfloat16 on an accelerator and float32 on a CPU."""
    if precision != "auto":
        return precision
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def for_training(model: Classifier, config: ConfigDict) -> Classifier:
    """Applies the config's `remat` and `fused_attention`."""
    if config.fused_attention:
        if not config.model.weights or resolve_precision(config.precision) != "bfloat16":
            raise UserError("fused_attention needs a pretrained ViT in bfloat16. Switch it off.")
        model = classifier.with_spec(model, fused_attention=True)
    return classifier.with_spec(model, remat=config.remat)


def describe(model: Classifier) -> Network:
    """Returns all that `build` needs, as JSON holds it."""
    spec, head = model.encoder.spec, model.head
    if getattr(spec, "attention", self_attention.plain) is not self_attention.plain:
        raise UserError(
            "A model with an attention routine of its own cannot be saved, because a saved model "
            "names no code.\nUse the routine inside the loss alone, as ARCL does, or an adapter."
        )
    task_sizes = list(head.task_sizes) if isinstance(head, task_tokens.Heads) else []
    network = {
        "kind": "vit" if isinstance(spec, vit.Spec) else "convit",
        "spec": _sizes(spec),
        "columns": head.classes if isinstance(head, Head) else sum(task_sizes),
        "task_tokens": task_sizes,
        "image_size": model.image_size,
        "mean": list(model.mean),
        "std": list(model.std),
    }
    if model.adapters:
        network["adapters"] = [adapters.describe(adapter) for adapter in model.adapters]
    return network


def _sizes(spec: Any) -> dict[str, Any]:
    """An optional part is named only where it is used, so a new one changes no description."""
    fields = (field for field in dataclasses.fields(spec) if field.name not in _NOT_SIZES)
    return {f.name: value for f in fields if (value := getattr(spec, f.name)) != f.default}


def build(network: Network, precision: str) -> Classifier:
    """Undoes `describe`."""
    is_vit = network["kind"] == "vit"
    family: Any = vit if is_vit else convit
    spec = family.Spec(**network["spec"], dtype=jnp.dtype(resolve_precision(precision)))
    model = Classifier(
        family.Encoder(spec),
        family.Readout(spec),
        Head(spec.width, network["columns"], has_norm=not is_vit),
        network["image_size"],
        tuple(network["mean"]),
        tuple(network["std"]),
    )
    model = adapters.with_adapters(model, *map(adapters.build, network.get("adapters", ())))
    sizes = tuple(network["task_tokens"])
    return classifier.with_task_tokens(model, sizes) if sizes else model
