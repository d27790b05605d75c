"""The places where an adapter can reach into a ViT's block. `adapters.py` has the adapters."""

import abc
import dataclasses
from collections.abc import Sequence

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
    ) -> Float[Array, "width three_width"] | None:
        """Returns a kernel that does the adapter's work too, or None if there is no such kernel."""
        return None
