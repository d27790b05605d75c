"""The two pytree nodes that make a wrong use of the masked gradient an error.

Each takes the place of one parameter's array. An optimiser with a state maps over the gradients
and its state together, so it fails on a node that its state lacks.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

# A power of two, so scaling is exact. Its square is below float32's precision.
_SMALL = 2.0**-12


@jax.tree_util.register_pytree_with_keys_class
class PairedGradient:
    """One parameter's plain and masked gradient. Only `paired_optimizer` can make it an update.

    It is a pytree, so `jax.lax.pmean`, sums and loss scaling treat both gradients alike.

    Its leaves are `plain` and the two terms of ARCL's ratio. The terms are stored scaled down, so a
    norm or a clip of the whole tree sees the plain gradient alone, and leaves the ratio as it is.

    >>> pair = PairedGradient(jnp.array([2.0]), jnp.array([1.0]))
    >>> halved = jax.tree.map(lambda leaf: leaf / 2, pair)
    >>> halved.plain.tolist(), halved.masked.tolist()
    ([1.0], [0.5])
    """

    __array_ufunc__ = None  # NumPy then leaves `array + pair` to `__radd__`.
    _FIELDS = ("plain", "numerator", "denominator")

    def __init__(self, plain: ArrayLike, masked: ArrayLike):
        if jnp.shape(plain) != jnp.shape(masked):
            raise ValueError(
                f"A masked gradient is {jnp.shape(masked)}, but its plain one {jnp.shape(plain)}."
            )
        self.plain = jnp.asarray(plain)
        self.numerator = jnp.asarray(masked, at_least_float32(self.plain)) * _SMALL
        self.denominator = jnp.asarray(plain, at_least_float32(self.plain)) * _SMALL

    @property
    def masked(self) -> Array:
        """The masked gradient."""
        return (self.numerator / _SMALL).astype(self.plain.dtype)

    def __radd__(self, other: Any) -> Array:
        raise TypeError(
            "A PairedGradient is not an array. Wrap the whole optimiser, as in "
            "arcl_jax.paired_optimizer(optax.adam(...)), or read its .plain or .masked."
        )

    def __repr__(self) -> str:
        return f"PairedGradient({self.plain!r}, for arcl_jax.paired_optimizer)"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(one), getattr(self, one)) for one in self._FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "PairedGradient":
        pair = object.__new__(cls)  # The leaves are scaled already, and need not be arrays.
        vars(pair).update(zip(cls._FIELDS, leaves, strict=True))
        return pair


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaskedUpdate:
    """A finished update, for `optax.apply_updates`. A later optimiser would undo its mask."""

    value: Any

    __array_ufunc__ = None

    def __radd__(self, parameter: ArrayLike) -> Array:
        return parameter + self.value


def is_pair(node: object) -> bool:
    """The `is_leaf` that stops at each `PairedGradient`."""
    return isinstance(node, PairedGradient)


def at_least_float32(leaf: ArrayLike) -> jnp.dtype:
    """Returns float32, or float64 for a leaf that has it."""
    return jnp.dtype(jnp.float64 if jnp.result_type(leaf) == jnp.float64 else jnp.float32)
