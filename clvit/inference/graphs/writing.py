"""Writes expressions out as an ONNX model."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from clvit.inference.graphs import nodes, sessions
from clvit.inference.graphs.nodes import Node
from clvit.version import __version__

OPSET, IR_VERSION = 20, 9  # The first with Gelu.


def as_model(
    outputs: Mapping[str, Node], batch: int | str = "batch", with_weights: bool = True
) -> onnx.ModelProto:
    """Returns the model of `outputs`. Without its weights, `sessions.start` must be given them."""
    domains = {node.op.rpartition(".")[0] for node in nodes.in_order(outputs.values())}
    return helper.make_model(
        _graph(outputs, batch, with_weights),
        opset_imports=[helper.make_opsetid(one, 1 if one else OPSET) for one in sorted(domains)],
        ir_version=IR_VERSION,
        producer_name="clvit",
        producer_version=__version__,
    )


def weights_of(outputs: Mapping[str, Node]) -> dict[str, np.ndarray]:
    """Returns the weights that `outputs` need."""
    found = (node.attributes for node in nodes.in_order(outputs.values()) if node.op == "Weight")
    return {one["name"]: one["value"] for one in found}


def session_of(outputs: Mapping[str, Node]) -> sessions.Session:
    """Returns a session that computes `outputs`. Its weights may exceed the 2 GB of a file."""
    graph = as_model(outputs, with_weights=False).SerializeToString()
    return sessions.start(graph, weights_of(outputs))


def folded(outputs: Mapping[str, Node]) -> dict[str, Node]:
    """Folds constants: precomputes values that depend on no image, such as quantised kernels."""
    fixed = _fixed_parts(outputs)
    values = sessions.run_once(_from_weights(fixed), weights_of(fixed)) if fixed else {}
    return _replaced(outputs, {node: nodes.constant(values[name]) for name, node in fixed.items()})


def in_two_steps(
    outputs: Mapping[str, Node], as_inputs: bool = False
) -> tuple[bytes, bytes, list[str]]:
    """Returns two graphs without stored weights, and the names of the weights of the second.

    The first graph takes the weights as inputs and computes the constants that `folded` would. The
    second computes `outputs` for one image, and takes those constants among its weights. Those
    are external data, or inputs if `as_inputs`.
    """
    fixed = {name: node for name, node in _fixed_parts(outputs).items() if weights_of({name: node})}
    stand_ins = {
        node: nodes.weight(name, np.broadcast_to(np.zeros((), node.dtype), node.shape))
        for name, node in fixed.items()
    }
    rest = _replaced(outputs, stand_ins)
    second = as_model(_weights_as_inputs(rest) if as_inputs else rest, 1, with_weights=False)
    return _from_weights(fixed) if fixed else b"", second.SerializeToString(), [*weights_of(rest)]


def _fixed_parts(outputs: Mapping[str, Node]) -> dict[str, Node]:
    """Returns, by name, the computed constants that image-dependent nodes read."""

    def stays(node: Node) -> bool:  # An engine knows an 8-bit kernel by this operator.
        return node.varies or node.op == "DequantizeLinear"

    order = nodes.in_order(outputs.values())
    fixed = [one for node in order if stays(node) for one in node.inputs if not stays(one)]
    return {f"folded_{k}": one for k, one in enumerate(dict.fromkeys(fixed)) if one.inputs}


def _from_weights(outputs: Mapping[str, Node]) -> bytes:
    """Returns a graph whose inputs are the weights."""
    return as_model(_weights_as_inputs(outputs)).SerializeToString()


def _weights_as_inputs(outputs: Mapping[str, Node]) -> dict[str, Node]:
    inputs = {
        node: dataclasses.replace(node, op="Input")
        for node in nodes.in_order(outputs.values())
        if node.op == "Weight"
    }
    return _replaced(outputs, inputs)


def _replaced(outputs: Mapping[str, Node], substitutes: Mapping[Node, Node]) -> dict[str, Node]:
    new = dict(substitutes)
    for node in nodes.in_order(outputs.values()):
        if node not in new and any(one in new for one in node.inputs):
            new[node] = dataclasses.replace(node, inputs=tuple(new.get(x, x) for x in node.inputs))
    return {name: new.get(node, node) for name, node in outputs.items()}


def image_by_image(output: Node, images: Node) -> Node:
    """Returns a loop that gives each of `images` in turn to the one input of `output`."""
    body = _graph({"of_one": output}, batch=1, with_weights=True, prefix="each_")
    singles = nodes.reshape(images, (1, *images.shape))
    shape, dtype = (1, *output.shape), output.dtype
    results = nodes.apply("Scan", singles, shape=shape, dtype=dtype, body=body, num_scan_inputs=1)
    return nodes.reshape(results, output.shape)


def _graph(
    outputs: Mapping[str, Node], batch: int | str, with_weights: bool, prefix: str = ""
) -> onnx.GraphProto:
    names = {nodes.ABSENT: ""}
    inputs, steps, arrays = [], [], {}

    def declared(name: str, node: Node) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(node.dtype)
        return helper.make_tensor_value_info(name, kind, [batch] * node.varies + [*node.shape])

    for node in nodes.in_order(outputs.values()):
        domain, _, op = node.op.rpartition(".")
        name = names.setdefault(node, node.attributes.get("name", f"{prefix}{op}_{len(names)}"))
        if op == "Input":
            inputs.append(declared(name, node))
        elif op == "Weight" and not with_weights:
            arrays[name] = _left_out(name, node)
        elif op in ("Weight", "Constant"):
            arrays[name] = numpy_helper.from_array(node.attributes["value"], name)
        elif op == "Result":
            names[node] = f"{names[node.inputs[0]]}_{node.attributes['place']}"
        elif node is not nodes.ABSENT:
            results = [name, *(f"{name}_{place}" for place in range(1, nodes.RESULTS.get(op, 1)))]
            operands = [names[one] for one in node.inputs]
            # ONNX Runtime 1.20 refuses some of its own fusions unless the steps have names.
            step = helper.make_node(op, operands, results, name, domain=domain, **node.attributes)
            steps.append(step)
    steps += [helper.make_node("Identity", [names[node]], [name]) for name, node in outputs.items()]
    ends = [declared(name, node) for name, node in outputs.items()]
    return helper.make_graph(steps, f"{prefix}clvit", inputs, ends, [*arrays.values()])


def _left_out(name: str, node: Node) -> onnx.TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(node.dtype)
    tensor = onnx.TensorProto(name=name, data_type=kind, dims=node.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights")
    return tensor
