"""Runs a graph of one image on OpenVINO, which is an extra. It imports neither JAX nor `onnx`."""

import sys
import threading
from collections.abc import Callable, Mapping

import numpy as np

from clvit.data import threads

# OpenVINO's converter reports each import to Intel. If it cannot import its client, it uses a stub.
_client = sys.modules.get("openvino_telemetry")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
try:
    import openvino
finally:
    del sys.modules["openvino_telemetry"]
    if _client:
        sys.modules["openvino_telemetry"] = _client


def start(
    graph: bytes, weights: Mapping[str, np.ndarray], cores: int, is_exact: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Compiles a graph whose inputs are `weights` and one more, and returns it as a function.

    Each call takes that many `cores`, and several threads may call at once. Unless it `is_exact`,
    OpenVINO computes in bfloat16 where the processor can.
    """
    core = openvino.Core()
    model = core.read_model(graph)
    for parameter in model.get_parameters():
        if (name := parameter.get_friendly_name()) in weights:
            constant = openvino.op.Constant(np.array(weights[name], order="C"), shared_memory=False)
            parameter.output(0).replace(constant.output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    settings = {
        "EXECUTION_MODE_HINT": "ACCURACY" if is_exact else "PERFORMANCE",
        "NUM_STREAMS": max(threads.cores() // cores, 1),
        "INFERENCE_NUM_THREADS": threads.cores(),
        "ENABLE_CPU_PINNING": False,  # The threads that decode need the same cores.
    }
    compiled, own = core.compile_model(model, "CPU", settings), threading.local()

    def run(inputs: np.ndarray) -> np.ndarray:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        own.request.start_async([inputs])
        own.request.wait()
        return own.request.get_output_tensor().data.copy()

    return run
