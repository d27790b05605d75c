"""What a backbone family is."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jaxtyping import PyTree

from clvit.models import vit
from clvit.models.checkpoint import Checkpoint, Link


@dataclasses.dataclass(frozen=True)
class Export:
    """How transformers holds a backbone of one size.

    Attributes:
        config: Its `config.json`, but for the classes.
        links: Its tensors.
        prefix: What stands before their names in the file.
        blanks: The shapes of tensors that transformers expects and never uses here.
        head_inputs: How many vectors its classifier reads. The first is our features.
    """

    config: dict[str, Any]
    links: list[Link]
    prefix: str = ""
    blanks: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    head_inputs: int = 1


@dataclasses.dataclass(frozen=True)
class Family:
    """One architecture, and its ways in and out.

    Attributes:
        spec: A frozen dataclass that no other family uses. Its fields are the saved description.
            It also tells `prefix_tokens`, `blocks` and `adapters`.
        encoder: Makes the module from images to tokens, from a spec.
        readout: Makes the module from tokens to features and the attention on the patches.
        model_types: The values of `model_type` in the `config.json` that it loads.
        load: Returns the spec and the parameters of a checkpoint, for an image size.
        export: Says how transformers holds a spec at an image size, or None if it cannot.
        head_norm: Whether the trained head has a norm of its own.
        task_tokens: Whether DyTox's tokens can take the readout's place.
    """

    spec: type
    encoder: Callable[[Any], nn.Module] = vit.Encoder
    readout: Callable[[Any], nn.Module] = vit.Readout
    model_types: tuple[str, ...] = ()
    load: Callable[[Checkpoint, int], tuple[Any, PyTree]] | None = None
    export: Callable[[Any, int], Export | None] = lambda spec, image_size: None
    head_norm: bool = False
    task_tokens: bool = False
