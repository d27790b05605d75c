"""The interface of a backbone family."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jaxtyping import PyTree

from clvit.models import vit
from clvit.models.checkpoint import Checkpoint, Link


@dataclasses.dataclass(frozen=True)
class Export:
    """Describes how transformers stores a backbone.

    Attributes:
        config: The content of `config.json`, without the classes.
        links: The mapping between parameters and tensors.
        prefix: The prefix of the tensors' names in the file.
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
    """One architecture, with the functions that load and export its checkpoints.

    Attributes:
        spec: A frozen dataclass that no other family uses. Its fields are the saved description.
            It also has `prefix_tokens`, `blocks` and `adapters`.
        encoder: Makes the module from images to tokens, from a spec.
        readout: Makes the module from tokens to features and the attention on the patches.
        model_types: The values of `model_type` in the `config.json` that it loads.
        load: Returns the spec and the parameters of a checkpoint, for an image size.
        export: Returns the `Export` of a spec at an image size, or None if transformers has none.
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
