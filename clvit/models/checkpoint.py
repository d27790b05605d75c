"""Converts between another library's checkpoint tensors and clvit's parameters."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import einops
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from clvit.errors import UserError

Tensors = dict[str, np.ndarray]


class Link(NamedTuple):
    """Maps one clvit parameter to the checkpoint tensors that are concatenated on its last axis.

    Attributes:
        path: The parameter's path.
        names: The tensors' names.
        shape: The shape of each tensor.
        axes: The einops pattern from a tensor to the parameter.
    """

    path: str
    names: tuple[str, ...]
    shape: tuple[int, ...]
    axes: str = "w -> w"


def refusal(source: str, problem: str) -> UserError:
    """Returns the error for a checkpoint with `problem`."""
    return UserError(
        f"{source} {problem}.\nmodel.weights takes a whole ViT, DINO, DINOv2, DINOv3, CLIP or "
        "SigLIP from transformers, or a plain ViT from timm."
    )


class Checkpoint:
    """A `config.json` and tensors. Each tensor is removed when read, to find unexpected ones."""

    def __init__(self, source: str, config: dict[str, Any], tensors: Mapping[str, np.ndarray]):
        self.source, self.config, self.left = source, config, dict(tensors)

    def refusal(self, problem: str) -> UserError:
        """Returns the error for `problem`."""
        return refusal(self.source, problem)

    def strip(self, prefix: str) -> None:
        """Drops the name under which a larger model, such as a classifier, keeps its backbone."""
        self.left = {name.removeprefix(prefix): value for name, value in self.left.items()}

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        """Returns the shape of a tensor with that many axes, and leaves it in place."""
        if name not in self.left:
            raise self.refusal(f"lacks the tensor {name}")
        if len(shape := self.left[name].shape) != axes:
            raise self.refusal(f"has {name} in the shape {shape}, and not with {axes} axes")
        return shape

    def params(
        self, links: Iterable[Link], unused: Sequence[str], zeros: Sequence[str] = ()
    ) -> PyTree:
        """Returns clvit's parameters. Every tensor must be linked, or match a pattern in `unused`.

        Tensors that match `zeros` are biases that the checkpoint's config omits, and are set to
        zero.
        """

        def take(name: str, link: Link) -> np.ndarray:
            tensor = np.zeros(link.shape) if _matches(name, zeros) else self._take(name, link.shape)
            return einops.rearrange(tensor.astype(np.float32, copy=False), link.axes)

        flat = {link.path: _joined(link, take) for link in links}
        if unexpected := [name for name in sorted(self.left) if not _matches(name, unused)]:
            more = f" and {len(unexpected) - 3} more" if len(unexpected) > 3 else ""
            raise self.refusal(f"has unexpected tensors: {', '.join(unexpected[:3])}{more}")
        return traverse_util.unflatten_dict(flat, sep="/")

    def _take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (found := self.shape(name, len(shape))) != shape:
            raise self.refusal(f"has {name} in the shape {found}, not {shape}")
        tensor = self.left.pop(name)
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.itemsize < 2:
            raise self.refusal(f"is quantised: {name} is {tensor.dtype}")
        return tensor


def to_tensors(params: PyTree, links: Iterable[Link]) -> Tensors:
    """Undoes `Checkpoint.params`."""
    flat, tensors = traverse_util.flatten_dict(params, sep="/"), {}
    for link in links:
        theirs, ours = link.axes.split(" -> ")
        sizes = {axis: n for axis, n in zip(theirs.split(), link.shape, strict=True) if axis != "1"}
        parts = np.split(np.asarray(flat[link.path]), len(link.names), axis=-1)
        for name, part in zip(link.names, parts, strict=True):
            tensors[name] = einops.rearrange(part, f"{ours} -> {theirs}", **sizes)
    return tensors


def _joined(link: Link, take: Callable[[str, Link], np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate([take(name, link) for name in link.names], axis=-1))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
