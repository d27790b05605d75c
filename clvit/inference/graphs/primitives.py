"""The rules that translate each JAX primitive into ONNX operators.

A rule takes the result's shape, the operands and the primitive's parameters. The result is then
reshaped and cast as JAX says, so a rule need only get its elements and their order right.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from clvit.inference.graphs import nodes
from clvit.inference.graphs.nodes import (
    Node,
    Shape,
    Untranslatable,
    apply,
    constant,
    elementwise,
    integers,
    reshape,
)

Rule = Callable[..., Node | Sequence[Node]]

_SAME_MEANING = {
    **{name: name.capitalize() for name in ("abs", "add", "and", "ceil", "cos", "erf", "exp")},
    **{name: name.capitalize() for name in ("floor", "log", "max", "min", "mul", "neg", "not")},
    **{name: name.capitalize() for name in ("div", "or", "sign", "sin", "sqrt", "sub", "tanh")},
    "add_any": "Add",
    "logistic": "Sigmoid",
    "pow": "Pow",
}
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.capitalize()}" for name in ("max", "min", "sum")}
_SAME_ELEMENTS = ("convert_element_type", "copy", "name", "squeeze", "stop_gradient")


def cast(x: Node, dtype: Any) -> Node:
    """Converts the elements."""
    if x.dtype == dtype:
        return x
    return elementwise("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _same_meaning(op: str, dtype: Any, shape: Shape, *operands: Node, **_: Any) -> Node:
    return elementwise(op, *operands, dtype=dtype)


def _reduction(op: str, shape: Shape, x: Node, *, axes: Sequence[int], **_: Any) -> Node:
    return nodes.reduced(op, cast(x, np.int32) if x.dtype == bool else x, axes)


def _position(op: str, shape: Shape, x: Node, *, axes: Sequence[int], **_: Any) -> Node:
    axis = axes[0] - len(x.shape)
    return apply(op, x, shape=shape, dtype=np.int64, axis=axis, keepdims=0)


def _broadcast(shape: Shape, x: Node, /, *, broadcast_dimensions: Sequence[int], **_: Any) -> Node:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return nodes.expand(reshape(x, tuple(sizes.get(k, 1) for k in range(len(shape)))), shape)


def _concatenate(shape: Shape, *parts: Node, dimension: int) -> Node:
    like = max(parts, key=lambda part: part.varies)
    alike = (nodes.for_each_image(part, like) for part in parts if all(part.shape))
    return apply("Concat", *alike, shape=shape, axis=dimension - len(shape))


def _stack(shape: Shape, *parts: Node, axis: int) -> Node:
    thin = (*shape[:axis], 1, *shape[axis + 1 :])
    return _concatenate(shape, *(reshape(part, thin) for part in parts), dimension=axis)


def _tile(shape: Shape, x: Node, *, reps: Sequence[int]) -> Node:
    return apply("Tile", x, integers((1,) * x.varies + tuple(reps)), shape=shape)


def _dot(shape: Shape, left: Node, right: Node, *, dimension_numbers: Any, **_: Any) -> Node:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers

    def free(x: Node, *taken: int) -> list[int]:
        return [axis for axis in range(len(x.shape)) if axis not in taken]

    def matrices(
        x: Node, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
    ) -> Node:
        stack = [x.shape[axis] for axis in batch if x.shape[axis] != 1]
        sides = (math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns))
        return reshape(nodes.transpose(x, [*batch, *rows, *columns]), (*stack, *sides))

    left = matrices(left, left_batch, free(left, *left_batch, *left_summed), left_summed)
    right = matrices(right, right_batch, right_summed, free(right, *right_batch, *right_summed))
    return apply("MatMul", left, right, shape=(*left.shape[:-1], right.shape[-1]))


def _gather(
    shape: Shape, x: Node, starts: Node, *, dimension_numbers: Any, slice_sizes: Shape, **_: Any
) -> Node:
    """Works out each element's place in the flattened `x`. An index out of bounds is clipped."""
    numbers = dimension_numbers
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))])
    indexed = [*numbers.start_index_map]
    last = np.subtract(x.shape, slice_sizes)[indexed]
    starts = elementwise("Min", elementwise("Max", cast(starts, np.int64), 0), integers(last))
    corner = elementwise("Mul", starts, integers(strides[indexed]))
    corner = nodes.reduced("ReduceSum", corner, [len(starts.shape) - 1])

    grid = np.indices(shape, sparse=True)
    of_starts = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    sliced = [k for k in range(len(x.shape)) if k not in (*numbers.collapsed_slice_dims, *batched)]
    follows = dict(zip(sliced, numbers.offset_dims, strict=True))
    follows |= {axis: of_starts[own] for axis, own in batched.items()}
    offsets = sum(strides[axis] * grid[own] for axis, own in follows.items())
    spread = tuple(size if axis in of_starts else 1 for axis, size in enumerate(shape))
    places = elementwise("Add", reshape(corner, spread), constant(offsets, np.int64))

    flat, places = reshape(x, (math.prod(x.shape),)), reshape(places, (math.prod(shape),))
    op = "GatherElements" if flat.varies and places.varies else "Gather"
    return apply(op, flat, places, shape=places.shape, axis=-1)


def _iota(shape: Shape, /, *, dimension: int, dtype: Any, **_: Any) -> Node:
    return nodes.expand(constant(np.indices(shape, sparse=True)[dimension], dtype), shape)


def _pad(shape: Shape, x: Node, filler: Node, *, padding_config: Any) -> Node:
    before, after, between = zip(*padding_config, strict=True)
    if any(between) or filler.varies:
        raise Untranslatable("padding between elements")
    axes = integers(range(-len(shape), 0))
    return apply("Pad", x, integers(before + after), filler, axes, shape=shape)


def _select(shape: Shape, which: Node, *cases: Node) -> Node:
    if which.dtype != bool:
        raise Untranslatable("a choice among more than two")
    otherwise, then = (cast(one, np.int32) if one.dtype == bool else one for one in cases)
    return elementwise("Where", which, then, otherwise)


def _slice(
    shape: Shape, x: Node, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Node:
    lists = start_indices, limit_indices, range(-len(shape), 0), strides or [1] * len(shape)
    return x if x.shape == shape else apply("Slice", x, *map(integers, lists), shape=shape)


def _split(shape: Shape, x: Node, *, sizes: Sequence[int], axis: int) -> list[Node]:
    def part(size: int, end: int) -> Node:
        own = (*x.shape[:axis], int(size), *x.shape[axis + 1 :])
        bounds = [end - size], [end], [axis - len(own)]
        return apply("Slice", x, *map(integers, bounds), shape=own)

    return [*map(part, sizes, np.cumsum(sizes))]


def _top_k(shape: Shape, x: Node, *, k: int, axis: int) -> list[Node]:
    values = apply("TopK", x, integers([k]), shape=shape, axis=axis % len(shape) - len(shape))
    return [values, nodes.result(values, 1, shape, np.int64)]


def _reshape(shape: Shape, x: Node, *, dimensions: Sequence[int] | None, **_: Any) -> Node:
    return nodes.transpose(x, dimensions) if dimensions else x


RULES: dict[str, Rule] = {
    **{name: functools.partial(_same_meaning, op, None) for name, op in _SAME_MEANING.items()},
    **{name: functools.partial(_same_meaning, op, bool) for name, op in _COMPARISONS.items()},
    **{name: functools.partial(_reduction, op) for name, op in _REDUCTIONS.items()},
    **dict.fromkeys(_SAME_ELEMENTS, lambda shape, x, /, **_: x),
    "argmax": functools.partial(_position, "ArgMax"),
    "argmin": functools.partial(_position, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "erfc": lambda shape, x: elementwise("Sub", 1, elementwise("Erf", x)),
    "gather": _gather,
    "integer_pow": lambda shape, x, y: elementwise("Pow", x, y),
    "iota": _iota,
    "is_finite": lambda shape, x: elementwise("Less", elementwise("Abs", x), np.inf, dtype=bool),
    "log1p": lambda shape, x, **_: elementwise("Log", elementwise("Add", x, 1)),
    "ne": lambda shape, x, y: elementwise("Not", elementwise("Equal", x, y, dtype=bool)),
    "pad": _pad,
    "reduce_and": functools.partial(_reduction, "ReduceMin"),
    "reduce_or": functools.partial(_reduction, "ReduceMax"),
    "reshape": _reshape,
    "rsqrt": lambda shape, x, **_: elementwise("Reciprocal", elementwise("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda shape, x: elementwise("Mul", x, x),
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "transpose": lambda shape, x, permutation: nodes.transpose(x, permutation),
}
