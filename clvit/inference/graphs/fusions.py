"""Replaces subgraphs with faster fused operators. A missed pattern costs only speed."""

import math

from clvit.inference.graphs import nodes
from clvit.inference.graphs.nodes import Node, apply, elementwise, reshape, transpose


def fused(node: Node) -> Node:
    """Returns an equivalent, faster node that uses only standard ONNX operators."""
    match node:
        case Node("Reshape", (x, _)):
            return reshape(fused(x), node.shape)
        case Node("Div", (Node("Exp") as powers, Node("ReduceSum", (summed, axes)))):
            if summed is powers and axes.shape == (1,):
                return _softmax(powers.inputs[0], int(axes.attributes["value"][0]))
        case Node("Div", (Node("Mul", (x, Node("Add", (one, Node("Erf", (scaled,)))))), two)):
            if scaled.op == "Mul" and scaled.inputs[0] is x:
                numbers = scaled.inputs[1], one, two
                if all(map(_is, numbers, (math.sqrt(0.5), 1, 2))):
                    return elementwise("Gelu", x)
        case Node("Mul", (x, Node(varies=False) as scale)):
            if (layer := _dense(x)) and scale.shape == x.shape[-1:]:
                rows, *own = layer
                scaled_parts = (elementwise("Mul", part, scale) for part in own)
                return reshape(_layer(rows, *scaled_parts), node.shape)
        case Node("Slice", (x, start, stop, axis)):
            if (layer := _dense(x)) and axis.attributes["value"].tolist() == [-1]:
                rows, *own = layer
                shapes = ((*part.shape[:-1], node.shape[-1]) for part in own)
                cut = (
                    apply("Slice", part, start, stop, axis, shape=shape)
                    for part, shape in zip(own, shapes, strict=True)
                )
                return reshape(_layer(rows, *cut), node.shape)
        case Node("Sub" | "Div" as op, (Node(shape=(_, _, 3)) as x, Node(shape=(3,)) as colours)):
            # Broadcasting over only three channels is slow, so expand the constant to whole rows.
            return elementwise(op, x, nodes.expand(colours, x.shape[1:]))
    return node


def with_attention_kernel(output: Node) -> Node:
    """Returns the expression with an operator for attention that only ONNX Runtime has."""
    return nodes.rewritten(output, _attention)


def _attention(node: Node) -> Node:
    match node:
        case Node("MatMul", (Node("Softmax", (scores,), {"axis": -1}), value)):
            match scores:
                case Node(
                    "MatMul", (Node("Div", (query, Node("Constant", shape=()) as root)), key)
                ):
                    if _are_heads(query, key, value):
                        return _attended(query, key, value, 1 / float(root.attributes["value"]))
        # Rebuilding these lets them cancel the transpose and reshape that end `_attended`.
        case Node("Transpose", (x,), {"perm": perm}):
            return transpose(x, [axis - x.varies for axis in perm[x.varies :]])
        case Node("Reshape", (x, _)):
            return reshape(x, node.shape)
    return node


def _are_heads(query: Node, key: Node, value: Node) -> bool:
    """Whether they are [heads, queries, depth], [heads, depth, keys] and [heads, keys, depth]."""
    if not all(part.varies and len(part.shape) == 3 for part in (query, key, value)):
        return False
    return query.shape[::2] == key.shape[:2] == value.shape[::2]


def _attended(query: Node, key: Node, value: Node, scale: float) -> Node:
    heads, queries, depth = query.shape
    by_token = transpose(query, (1, 0, 2)), transpose(key, (2, 0, 1)), transpose(value, (1, 0, 2))
    rows = (reshape(part, (part.shape[0], heads * depth)) for part in by_token)
    op, shape = "com.microsoft.MultiHeadAttention", (queries, heads * depth)
    mixed = apply(op, *rows, shape=shape, num_heads=heads, scale=scale)
    return transpose(reshape(mixed, (queries, heads, depth)), (1, 0, 2))


def _softmax(x: Node, axis: int) -> Node:
    """Returns a Softmax of `x`, dropping the subtraction of the maximum, which is built in."""
    match x:
        case Node("Sub", (scores, shift)) if (scores.shape, scores.varies) == (x.shape, x.varies):
            if len(shift.shape) < -axis or shift.shape[axis] == 1:
                x = scores
    return apply("Softmax", x, shape=x.shape, axis=axis)


def _dense(x: Node) -> tuple[Node, Node, Node] | None:
    """Returns the rows, the kernel and the bias, if `x` is a dense layer's result."""
    match x:
        case Node("Reshape", (inner, _)) if inner.shape[-1:] == x.shape[-1:]:
            return _dense(inner)
        case Node("Add", (Node("MatMul", (rows, kernel)), bias)):
            if not (kernel.varies or bias.varies) and bias.shape == kernel.shape[1:]:
                return rows, kernel, bias
    return None


def _layer(rows: Node, kernel: Node, bias: Node) -> Node:
    product = apply("MatMul", rows, kernel, shape=(*rows.shape[:-1], kernel.shape[1]))
    return elementwise("Add", product, bias)


def _is(node: Node, number: float) -> bool:
    is_number = node.op == "Constant" and not node.shape
    return is_number and math.isclose(node.attributes["value"], number, rel_tol=1e-6)
