"""The places where an adapter can reach into a ViT's block. `adapters.py` has the adapters."""

import abc
import dataclasses
import functools
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from clvit.models.layers import Rows, Tokens
from clvit.models.self_attention import QKV


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter(abc.ABC):
    """A few new parameters in some blocks. Each method is given one block's, as `own`.

    Attributes:
        name: Its parameters lie under BLOCK/adapters/NAME/. Two of one kind need two names.
        layers: The blocks that it is in, counted from 0. None is all of them.
    """

    can_fold: ClassVar[bool] = False  # Whether it has `folded`.
    name: str
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        # JSON and callers give lists and ranges, but a model is hashed when it is compiled.
        for field, value in vars(self).items():
            if isinstance(value, list | range):
                object.__setattr__(self, field, tuple(value))

    def is_in(self, layer: int) -> bool:
        """Whether that block has it."""
        return self.layers is None or layer in self.layers

    @abc.abstractmethod
    def draw(self, key: Array, width: int) -> PyTree:
        """Returns one block's first parameters."""

    def projected(self, own: PyTree, normed: Tokens, qkv: QKV) -> QKV:
        """Changes the queries, keys and values that were projected from `normed`."""
        return qkv

    def extended(self, own: PyTree, qkv: QKV) -> QKV:
        """Appends keys and values that belong to no token."""
        return qkv

    def beside_mlp(self, own: PyTree, x: Rows, output: Rows) -> Rows:
        """Changes the MLP's `output` for the residual stream `x`."""
        return output

    def folded(
        self, own: PyTree, qkv_kernel: Float[Array, "width three_width"]
    ) -> Float[Array, "width three_width"]:
        """Returns a kernel that does the adapter's work too."""
        raise NotImplementedError


def with_missing(params: PyTree, spec: Any, seed: int) -> PyTree:
    """Returns `params`, with fresh ones for those of the spec's adapters that have none yet."""

    def draw(adapter: Adapter, layer: int, block: dict[str, Any]) -> None:
        if adapter.name not in block.setdefault("adapters", {}):
            # By name, so that one adapter's values do not depend on which others there are.
            place = zlib.crc32(f"{adapter.name}/{layer}".encode())
            key = jax.random.fold_in(jax.random.key(seed), place)
            block["adapters"][adapter.name] = jax.device_get(adapter.draw(key, spec.width))

    return _edited(params, spec, draw)


def folded(params: PyTree, spec: Any) -> PyTree:
    """Returns parameters whose kernels do the adapters' work. All of them must be able to fold."""

    def fold(adapter: Adapter, layer: int, block: dict[str, Any]) -> None:
        own, kernel = block["adapters"].pop(adapter.name), jnp.asarray(block["qkv_kernel"])
        block["qkv_kernel"] = jax.device_get(adapter.folded(own, kernel))

    return _edited(params, spec, fold)


def _edited(params: PyTree, spec: Any, edit: Callable[[Adapter, int, Any], None]) -> PyTree:
    """Returns a copy, after `edit` has changed each block once for each adapter that is in it."""
    params = jax.tree.map(lambda leaf: leaf, params)
    for adapter in spec.adapters:
        for layer, path in enumerate(spec.blocks):
            if adapter.is_in(layer):
                edit(adapter, layer, functools.reduce(operator.getitem, path.split("/"), params))
    return params
