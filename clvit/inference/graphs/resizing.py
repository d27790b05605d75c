"""Resizes an image of any size inside an ONNX graph, with the same result as Pillow.

Shapes are known only when the graph runs, so only the last node has a `shape`.
Positions are whole numbers until they have been subtracted. OpenVINO computes in bfloat16 on many
processors, which cannot tell neighbouring positions apart beyond 256.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from clvit.data.augment.transforms import Transform
from clvit.inference.graphs import nodes
from clvit.inference.graphs.nodes import Node, constant, integers

_CUBIC_A = -0.5


def resized(image: Node, transform: Transform, short_side: int) -> Node:
    """Shrinks an image to `short_side`, as decoding does, and then applies `transform.plain`.

    Both steps together are one matrix for each axis. ONNX's `Resize` is not used: it cannot start
    between two pixels, as a centred crop does, and runtimes differ on its antialiasing.
    """
    height, width = _length(image, 1), _length(image, 2)
    shortest = _op("Min", height, width)
    reduced_shortest = _integer_op("Min", shortest, short_side)
    side = round(transform.size / transform.eval_crop)
    kept = (side - transform.size) // 2 + np.arange(transform.size)

    def matrix(length: Node) -> Node:
        reduced = _rounded_quotient(_op("Mul", length, reduced_shortest), shortest)
        if transform.eval_stretch:
            second = _resampling(reduced, reduced, side, kept, _triangle)
        else:
            second = _resampling(reduced, reduced_shortest, side, kept, _cubic)
        weights = _times_reduction(second, length, reduced)
        return _op("Div", weights, _op("ReduceSum", weights, integers([0])))

    planes = _op("Cast", _op("Transpose", image, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    planes = _as_levels(_op("MatMul", planes, matrix(width)))
    planes = _as_levels(_op("MatMul", _op("Transpose", matrix(height)), planes))
    pixels = _op("Transpose", _op("Cast", planes, to=TensorProto.UINT8), perm=[0, 2, 3, 1])
    return dataclasses.replace(pixels, shape=(transform.size, transform.size, 3), dtype=image.dtype)


def _times_reduction(matrix: Node, length: Node, reduced: Node) -> Node:
    """Returns R @ matrix, where R takes a row of `length` pixels to one of `reduced` pixels.

    R is never formed, since it would grow with the square of the length. Each of its rows has
    only four entries.
    """
    # Pixel i has its centre at (i + 1/2) reduced / length - 1/2, here in units of 1 / (2 length).
    unit = _integer_op("Mul", length, 2)
    centres = _op("Sub", _op("Mul", _odd_numbers(length), reduced), length)
    taps = _op("Div", _op("Add", centres, unit), unit)  # `Div` rounds a negative number up.
    taps = _op("Add", taps, constant([[-2], [-1], [0], [1]], np.int64))
    inside = _op("Min", _integer_op("Max", taps, 0), _integer_op("Sub", reduced, 1))
    weights = _cubic(_distance(_op("Mul", taps, unit), centres, unit))
    weights = _op("Where", _op("Equal", taps, inside), weights, 0)
    rows = _op("Mul", _op("Gather", matrix, inside), _op("Unsqueeze", weights, integers([2])))
    return _op("ReduceSum", rows, integers([0]), keepdims=0)


def _length(image: Node, axis: int) -> Node:
    return _op("Gather", _op("Shape", image), constant(axis, np.int64))


def _rounded_quotient(dividend: Node, divisor: Node) -> Node:
    """Rounds a half to the even number, as Python does."""
    raised, doubled = (
        _op("Add", _integer_op("Mul", dividend, 2), divisor),
        _integer_op("Mul", divisor, 2),
    )
    quotient = _op("Div", raised, doubled)
    is_half = _op("Equal", _op("Mul", quotient, doubled), raised)
    return _op("Where", is_half, _integer_op("Mul", _integer_op("Div", quotient, 2), 2), quotient)


def _resampling(
    length: Node, span: Node, side: int, kept: np.ndarray, kernel: Callable[[Node], Node]
) -> Node:
    """Returns the `kept` columns of the matrix that takes a row's middle `span` to `side` pixels.

    The columns are not normalised yet.
    """
    # Both are measured from the start of the span, in units of 1 / (2 side) of a source pixel.
    sources = _integer_op("Mul", _op("Add", _odd_numbers(length), _op("Sub", span, length)), side)
    sources = _op("Unsqueeze", sources, integers([1]))
    targets = _op("Mul", span, integers(2 * kept + 1))
    return kernel(
        _distance(sources, targets, _integer_op("Mul", _integer_op("Max", span, side), 2))
    )


def _odd_numbers(count: Node) -> Node:
    """Returns 1, 3, 5, ..., which are the centres of `count` pixels in units of half a pixel."""
    return _integer_op("Range", 1, _integer_op("Mul", count, 2), 2)


def _distance(first: Node, second: Node, unit: Node) -> Node:
    gap, unit = (_op("Cast", x, to=TensorProto.FLOAT) for x in (_op("Sub", first, second), unit))
    return _op("Div", _op("Abs", gap), unit)


def _triangle(x: Node) -> Node:
    return _op("Relu", _op("Sub", 1, x))


def _cubic(x: Node) -> Node:
    """Keys' kernel: (1 - x)(1 + x - (a + 2)x²) up to 1, and a(x - 1)(x - 2)² from there to 2."""
    near = _op("Sub", _op("Add", 1, x), _op("Mul", _op("Mul", x, x), _CUBIC_A + 2))
    to_end = _op("Relu", _op("Sub", 2, x))
    far = _op("Mul", _op("Mul", to_end, to_end), -_CUBIC_A)
    return _op("Mul", _op("Sub", 1, x), _op("Where", _op("Less", x, 1), near, far))


def _as_levels(x: Node) -> Node:
    """Pillow keeps 8 bits after each of its two passes."""
    return _op("Clip", _op("Floor", _op("Add", x, 0.5)), 0, 255)


def _integer_op(op: str, *operands: Node | int) -> Node:
    return _op(op, *(one if isinstance(one, Node) else constant(one, np.int64) for one in operands))


def _op(op: str, *operands: Node | float, **attributes: Any) -> Node:
    inputs = (one if isinstance(one, Node) else constant(one, np.float32) for one in operands)
    return nodes.apply(op, *inputs, shape=(), **attributes)
