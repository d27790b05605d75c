"""Takes the dense layers' products in 8 bits, with no calibration images.

Each column of a kernel has its own scale. Activations get theirs as they come, from the whole
tensor, so such a graph must be given one image at a time.
"""

import numpy as np

from clvit.graphs import nodes
from clvit.graphs.nodes import Node, apply, elementwise
from clvit.graphs.primitives import cast


def in_8_bits(output: Node) -> Node:
    """Returns the expression with each product by a fixed matrix in 8 bits."""
    return nodes.rewritten(output, _quantised)


def _quantised(node: Node) -> Node:
    match node:
        case Node(
            "MatMul", (Node(varies=True) as x, Node(varies=False, shape=(rows, _)) as kernel)
        ):
            return node if rows % 2 else _product(x, kernel)
    return node


def _product(x: Node, kernel: Node) -> Node:
    levels = apply("DynamicQuantizeLinear", x, shape=x.shape, dtype=np.uint8)
    step, zero = nodes.result(levels, 1, (), x.dtype), nodes.result(levels, 2, (), np.uint8)
    steps = _steps(kernel)
    whole = cast(elementwise("Round", elementwise("Div", kernel, steps)), np.int8)
    shape = (*x.shape[:-1], kernel.shape[1])
    summed = apply("MatMulInteger", levels, whole, zero, shape=shape, dtype=np.int32)
    scale = apply("Mul", step, steps, shape=steps.shape)
    return apply("Mul", cast(summed, x.dtype), scale, shape=shape)


def _steps(kernel: Node) -> Node:
    """Returns the value of one level in each column.

    An x86 processor without VNNI adds the products of neighbouring rows in 16 bits, which 255 times
    a sum above 128 overflows. Bounding those sums costs a third of a bit, where the usual remedy
    halves every weight.
    """
    rows, columns = kernel.shape
    pairs = nodes.reduced("ReduceSum", nodes.reshape(kernel, (rows // 2, 2, columns)), [1])
    single, paired = (
        nodes.reshape(nodes.reduced("ReduceMax", elementwise("Abs", part), [0]), (columns,))
        for part in (kernel, nodes.reshape(pairs, (rows // 2, columns)))
    )
    return elementwise("Div", elementwise("Max", single, paired, 1e-20), 127)
