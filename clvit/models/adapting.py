"""The interface of an adapter: the places where it can change a ViT's block."""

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

from clvit.errors import UserError
from clvit.models.layers import Features, Rows, Tokens
from clvit.models.self_attention import QKV


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter(abc.ABC):
    """A few new parameters in some blocks. Each method takes one block's adapter parameters.

    Attributes:
        name: Its parameters are under BLOCK/adapters/NAME/. Each adapter needs a distinct name.
        layers: The indices of the blocks that it is in, or None for all blocks.
    """

    can_fold: ClassVar[bool] = False  # Whether it implements `folded`.
    name: str
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        # JSON and callers give lists and ranges, but a model is hashed when it is compiled.
        for field, value in vars(self).items():
            if isinstance(value, list | range):
                object.__setattr__(self, field, tuple(value))

    def require_sizes(self, *fields: str) -> None:
        """Raises unless each of `fields` is a positive integer."""
        for field in fields:
            if not isinstance(size := getattr(self, field), int) or size < 1:
                kind = type(self).__name__
                raise UserError(f"{kind}'s {field} is an int of 1 or more, not {size!r}.")

    def is_in(self, layer: int) -> bool:
        """Returns whether the adapter is in block `layer`."""
        return self.layers is None or layer in self.layers

    @abc.abstractmethod
    def draw(self, key: Array, width: int) -> PyTree:
        """Returns one block's initial parameters."""

    def projected(self, params: PyTree, normed: Tokens, qkv: QKV) -> QKV:
        """Changes the queries, keys and values that were projected from `normed`."""
        return qkv

    def extended(self, params: PyTree, qkv: QKV) -> QKV:
        """Appends keys and values that belong to no token."""
        return qkv

    def beside_mlp(self, params: PyTree, x: Rows, output: Rows) -> Rows:
        """Changes the MLP's `output` for the residual stream `x`."""
        return output

    def folded(
        self, params: PyTree, qkv_kernel: Float[Array, "width three_width"]
    ) -> Float[Array, "width three_width"]:
        """Returns the kernel with the adapter merged into it."""
        raise NotImplementedError


# For each image, the keys and then the values to append to one block's attention.
Prefixes = Float[Array, "batch 2 length width"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts(Adapter):
    """An adapter that chooses extra tokens or attention prefixes for each image, by its query.

    The query is the image's features without adapters, so a prediction takes two passes. The
    parameters are under encoder/adapters/NAME/, and may grow. The `layers` receive the prefixes.
    """

    def is_in(self, layer: int) -> bool:
        return False

    @property
    def num_tokens(self) -> int:
        """How many tokens it adds."""
        return 0

    @property
    def is_read(self) -> bool:
        """Whether the features are the prompt tokens' mean output, and not the class token's."""
        return False

    def tokens(self, params: PyTree, query: Features) -> Float[Array, "batch prompts width"]:
        """Returns each image's prompt tokens."""
        raise NotImplementedError

    def prefixes(self, params: PyTree, query: Features) -> dict[int, Prefixes]:
        """Returns the prefixes of each of its `layers`."""
        return {}


def with_missing(params: PyTree, spec: Any, seed: int) -> PyTree:
    """Returns `params` with initial values for each adapter of the spec that has none yet."""

    def draw(adapter: Adapter, layer: int, block: dict[str, Any]) -> None:
        if adapter.name not in block.setdefault("adapters", {}):
            # By name, so that one adapter's values do not depend on which others there are.
            place = zlib.crc32(f"{adapter.name}/{layer}".encode())
            key = jax.random.fold_in(jax.random.key(seed), place)
            block["adapters"][adapter.name] = jax.device_get(adapter.draw(key, spec.width))

    return _edited(params, spec, draw)


def folded(params: PyTree, spec: Any) -> PyTree:
    """Returns `params` with all adapters merged into the kernels. Each must have `can_fold`."""

    def fold(adapter: Adapter, layer: int, block: dict[str, Any]) -> None:
        own, kernel = block["adapters"].pop(adapter.name), jnp.asarray(block["qkv_kernel"])
        block["qkv_kernel"] = jax.device_get(adapter.folded(own, kernel))

    return _edited(params, spec, fold)


def _edited(params: PyTree, spec: Any, edit: Callable[[Adapter, int, Any], None]) -> PyTree:
    """Returns a copy, after `edit` has changed each place that holds an adapter's parameters."""
    params = jax.tree.map(lambda leaf: leaf, params)
    for adapter in spec.adapters:
        if isinstance(adapter, Prompts):
            edit(adapter, 0, params["encoder"])
        for layer, path in enumerate(spec.blocks):
            if adapter.is_in(layer):
                edit(adapter, layer, functools.reduce(operator.getitem, path.split("/"), params))
    return params
