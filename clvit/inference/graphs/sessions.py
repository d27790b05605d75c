"""Runs a graph on ONNX Runtime, on the CPU. It imports neither JAX nor `onnx`."""

import os
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

# Its official builds report their use to Microsoft, unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

Session: TypeAlias = onnxruntime.InferenceSession


def start(
    graph: bytes, weights: Mapping[str, np.ndarray] | None = None, threads: int = 0
) -> Session:
    """Starts a session, given the `weights` that the graph omits. `threads=0` uses every core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # A thread that spins between operators would take a core from decoding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in (weights or {}).items()}
    values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays.values())]
    options.add_external_initializers([*arrays], values)
    return Session(graph, options, providers=["CPUExecutionProvider"])


def run_once(graph: bytes, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs a graph on those of `arrays` that it takes, and returns its outputs by name.

    This is how weights are prepared. ONNX Runtime's own constant folding keeps every intermediate
    value, which for the 8-bit kernels of a ViT-B takes 3 GB.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    session = Session(graph, options, providers=["CPUExecutionProvider"])
    inputs = {one.name: np.asarray(arrays[one.name], order="C") for one in session.get_inputs()}
    names = [one.name for one in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
