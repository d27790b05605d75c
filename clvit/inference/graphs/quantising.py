"""Quantises the dense layers to 8 bits, without calibration images.

A ViT's activations have outliers, in a few channels and in a few tokens. With one scale for a
whole tensor, all other values would round to almost nothing. So the channels are first mixed by a
rotation (QuaRot: Ashkboos et al., 2024), and each token and each kernel column has its own scale.

The activations' range depends on the whole tensor, so the graph must get one image at a time.
"""

import math

import numpy as np
import scipy.linalg

from clvit.inference.graphs import nodes
from clvit.inference.graphs.nodes import Node, apply, elementwise
from clvit.inference.graphs.primitives import cast

_ROTATED_TOGETHER = 32  # Channels. The rotation is in float32, and its cost grows with this.
# The patch embedding and the first attention's two layers are 4% of a ViT's work. In 8 bits they
# cause more error than all the other layers together.
_FLOAT_LAYERS = 3
_TINY = 1e-20  # Keeps a row or column of zeros from being divided by zero.


def in_8_bits(output: Node, float_layers: int = _FLOAT_LAYERS, is_static: bool = False) -> Node:
    """Returns the expression with its dense layers in 8 bits, except the first `float_layers`.

    ONNX Runtime has a fast kernel that finds each tensor's range. OpenVINO has none, and is fast
    if the range `is_static`.
    """
    depths: dict[Node, int] = {}
    for node in nodes.in_order([output]):
        depths[node] = _is_dense(node) + max((depths[one] for one in node.inputs), default=0)
    # The first layers and their inputs are not rewritten, so they can be recognised by identity.
    first = {node for node, depth in depths.items() if depth <= float_layers}

    def quantised(node: Node) -> Node:
        if node in first or not _is_dense(node):
            return node
        return _product(node.inputs[0], node.inputs[1], is_static)

    return nodes.rewritten(output, quantised)


def _is_dense(node: Node) -> bool:
    match node:
        case Node("MatMul", (Node(varies=True), Node(varies=False, shape=(rows, _)))):
            return rows % 2 == 0  # `_steps` takes the rows in pairs.
    return False


def _product(x: Node, kernel: Node, is_static: bool) -> Node:
    """Computes x @ kernel as (x R)(Rᵀ kernel), for an orthogonal block-diagonal R."""
    rotation = _rotation(math.gcd(x.shape[-1], _ROTATED_TOGETHER))
    is_normalised = (x.inputs[0] if x.op == "Reshape" else x).op == "LayerNormalization"
    x = _rotated_rows(x, rotation)
    kernel = _rotated_columns(kernel, rotation)
    if is_normalised and not is_static:  # After a layer norm, all tokens have a similar magnitude.
        return _dynamic_product(x, kernel)
    sizes = elementwise("Max", _greatest_magnitude(x, len(x.shape) - 1), _TINY)
    product = _static_product if is_static else _dynamic_product
    return elementwise("Mul", product(elementwise("Div", x, sizes), kernel), sizes)


def _rotation(size: int) -> np.ndarray:
    """Returns a Hadamard matrix. Random signs keep a common offset from piling up in one column."""
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return (signs * scipy.linalg.hadamard(size) / math.sqrt(size)).astype(np.float32)


def _rotated_rows(x: Node, rotation: np.ndarray) -> Node:
    groups = nodes.reshape(x, (math.prod(x.shape) // len(rotation), len(rotation)))
    rotated = apply("MatMul", groups, nodes.constant(rotation), shape=groups.shape)
    return nodes.reshape(rotated, x.shape)


def _rotated_columns(kernel: Node, rotation: np.ndarray) -> Node:
    rows, columns = kernel.shape
    groups = nodes.reshape(kernel, (rows // len(rotation), len(rotation), columns))
    rotated = apply("MatMul", nodes.constant(rotation.T), groups, shape=groups.shape)
    return nodes.reshape(rotated, kernel.shape)


def _dynamic_product(x: Node, kernel: Node) -> Node:
    levels = apply("DynamicQuantizeLinear", x, shape=x.shape, dtype=np.uint8)
    step, zero = nodes.result(levels, 1, (), x.dtype), nodes.result(levels, 2, (), np.uint8)
    whole, steps = _rounded(kernel)
    shape = (*x.shape[:-1], kernel.shape[1])
    summed = apply("MatMulInteger", levels, whole, zero, shape=shape, dtype=np.int32)
    scale = apply("Mul", step, steps, shape=steps.shape)
    return apply("Mul", cast(summed, x.dtype), scale, shape=shape)


def _static_product(x: Node, kernel: Node) -> Node:
    """Multiplies an `x` in [-1, 1], in ONNX's quantise-dequantise form."""
    step, zero = nodes.constant(np.float32(1 / 127)), nodes.constant(np.uint8(128))
    levels = apply("QuantizeLinear", x, step, zero, shape=x.shape, dtype=np.uint8)
    x = apply("DequantizeLinear", levels, step, zero, shape=x.shape, dtype=x.dtype)
    kernel = apply("DequantizeLinear", *_rounded(kernel), shape=kernel.shape, dtype=x.dtype, axis=1)
    return apply("MatMul", x, kernel, shape=(*x.shape[:-1], kernel.shape[1]))


def _rounded(kernel: Node) -> tuple[Node, Node]:
    """Returns the kernel in 8 bits, and each column's step."""
    steps = _steps(kernel)
    return cast(elementwise("Round", elementwise("Div", kernel, steps)), np.int8), steps


def _steps(kernel: Node) -> Node:
    """Returns each column's quantisation step.

    An x86 processor without VNNI adds the products of neighbouring rows in 16 bits, which overflows
    if two weights sum to more than 128. Bounding those sums costs a third of a bit of precision.
    The usual fix, halving every weight, costs a whole bit.
    """
    rows, columns = kernel.shape
    pairs = nodes.reduced("ReduceSum", nodes.reshape(kernel, (rows // 2, 2, columns)), [1])
    single, paired = (
        nodes.reshape(_greatest_magnitude(part, 0), (columns,))
        for part in (kernel, nodes.reshape(pairs, (rows // 2, columns)))
    )
    return elementwise("Div", elementwise("Max", single, paired, _TINY), 127)


def _greatest_magnitude(x: Node, axis: int) -> Node:
    return nodes.reduced("ReduceMax", elementwise("Abs", x), [axis])
