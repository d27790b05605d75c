"""ONNX operators as expressions, which know the shape of their value for one image.

A value that `varies` with the image has an extra leading batch axis, which its `shape` omits. Axes
are counted from the end, so they mean the same with and without the batch axis.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clvit.errors import UserError

Shape = tuple[int, ...]
RESULTS = {"DynamicQuantizeLinear": 3, "TopK": 2}  # The operators that have several results.


class Untranslatable(UserError):
    """Raised when the function uses an operation that has no ONNX translation."""

    def __init__(self, what: str):
        super().__init__(
            f"This model uses {what}, which clvit cannot write as ONNX. Export it without --format."
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operator's result. Input, Weight, Constant, Result and Absent are not ONNX operators.

    Attributes:
        op: The operator's name, after its domain and a dot if it is not a standard one.
        varies: Whether it depends on the image.
        age: A creation counter, so sorting by it puts every node after its inputs.
    """

    op: str
    inputs: tuple["Node", ...]
    attributes: dict[str, Any]
    shape: Shape
    dtype: np.dtype
    varies: bool
    age: int = dataclasses.field(default_factory=itertools.count().__next__, init=False)


ABSENT = Node("Absent", (), {}, (), np.dtype(bool), False)  # An optional input that is left out.


def given(name: str, shape: tuple[Any, ...], dtype: DTypeLike) -> Node:
    """Returns an input of the graph. A dynamic size in `shape` is given as a string."""
    return Node("Input", (), {"name": name}, shape, np.dtype(dtype), True)


def weight(name: str, value: np.ndarray) -> Node:
    """Returns a named constant, which a saved graph may omit and be given when it is loaded."""
    return Node("Weight", (), {"name": name, "value": value}, value.shape, value.dtype, False)


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """Returns an array that is part of the graph."""
    array = np.asarray(value, dtype)
    return Node("Constant", (), {"value": array}, array.shape, array.dtype, False)


def integers(values: Iterable[int]) -> Node:
    """Returns a shape, or a list of axes, as operators take it."""
    return constant([*values], np.int64)


def apply(
    op: str, *inputs: Node, shape: Shape, dtype: DTypeLike | None = None, **attributes: Any
) -> Node:
    """Returns an operator's result, which has the type of its first input unless told otherwise."""
    kind = inputs[0].dtype if dtype is None else np.dtype(dtype)
    return Node(op, inputs, attributes, tuple(shape), kind, any(one.varies for one in inputs))


def result(several: Node, place: int, shape: Shape, dtype: DTypeLike) -> Node:
    """Returns output `place` of an operator in `RESULTS`. The operator's own node is output 0."""
    return apply("Result", several, shape=shape, dtype=dtype, place=place)


def elementwise(
    op: str, *operands: Node | float, dtype: DTypeLike | None = None, **attributes: Any
) -> Node:
    """Applies an operator that broadcasts. A number takes the type of the last `Node`."""
    arrays = [one for one in operands if isinstance(one, Node)]
    shape = np.broadcast_shapes(*(one.shape for one in arrays))
    rank = len(_trimmed(shape))

    def aligned(one: Node | float) -> Node:
        if not isinstance(one, Node):
            return constant(one, arrays[-1].dtype)
        own = _trimmed(one.shape)
        return reshape(one, (1,) * (rank - len(own)) * one.varies + own)

    kind = arrays[-1].dtype if dtype is None else dtype
    trimmed = apply(op, *map(aligned, operands), shape=_trimmed(shape), dtype=kind, **attributes)
    return reshape(trimmed, shape)


def reshape(x: Node, shape: Shape) -> Node:
    """Reshapes `x`, collapsing consecutive reshapes into one."""
    x = x.inputs[0] if x.op == "Reshape" else x
    if x.shape == tuple(shape):
        return x
    if x.op == "Constant":
        return constant(x.attributes["value"].reshape(shape))
    return apply("Reshape", x, integers((-1,) * x.varies + tuple(shape)), shape=shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    """Permutes the axes, collapsing consecutive transposes. Axes of size 1 move by a reshape."""
    shape = tuple(x.shape[axis] for axis in order)
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    order = [long.index(axis) for axis in order if axis in long]
    x = reshape(x, tuple(x.shape[axis] for axis in long))
    if x.op == "Transpose":
        earlier = [axis - x.varies for axis in x.attributes["perm"][x.varies :]]
        x, order = x.inputs[0], [earlier[axis] for axis in order]
    if order != sorted(order):
        perm = [0] * x.varies + [axis + x.varies for axis in order]
        x = apply("Transpose", x, shape=tuple(x.shape[axis] for axis in order), perm=perm)
    return reshape(x, shape)


def expand(x: Node, shape: Shape) -> Node:
    """Repeats the axes of size 1."""
    return x if x.shape == shape else apply("Expand", x, integers(shape), shape=shape)


def for_each_image(x: Node, like: Node) -> Node:
    """Gives `x` the batch axis of `like`, for an operator that does not broadcast."""
    if x.varies or not like.varies:
        return x
    batch = apply("Shape", like, shape=(1,), dtype=np.int64, end=1)
    sizes = apply("Concat", batch, integers(x.shape), shape=(1 + len(x.shape),), axis=0)
    return apply("Expand", x, sizes, shape=x.shape)


def reduced(op: str, x: Node, axes: Sequence[int]) -> Node:
    """Applies a reduction, and leaves its axes at size 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if shape == x.shape:
        return x
    rank = len(_trimmed(x.shape))
    own = integers(axis - len(shape) for axis in axes if x.shape[axis] != 1)
    return reshape(apply(op, reshape(x, x.shape[-rank:]), own, shape=shape[-rank:]), shape)


def in_order(outputs: Iterable[Node]) -> list[Node]:
    """Returns all nodes that `outputs` depend on, in topological order."""
    found, pending = set(), [*outputs]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.age)


def rewritten(output: Node, rule: Callable[[Node], Node]) -> Node:
    """Returns the expression with `rule` applied to each node, from the inputs on."""
    new: dict[Node, Node] = {}
    for node in in_order([output]):
        inputs = tuple(new[one] for one in node.inputs)
        new[node] = rule(
            node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)
        )
    return new[output]


def _trimmed(shape: Shape) -> Shape:
    """Drops the leading axes of size 1, so that no reshape stands in the way of a fusion."""
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))
