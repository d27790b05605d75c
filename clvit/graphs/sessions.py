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
    """Prepares a graph, given the `weights` that it left out. No `threads` means one a core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # A thread that spins between operators would take a core from decoding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in (weights or {}).items()}
    values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays.values())]
    options.add_external_initializers([*arrays], values)
    return Session(graph, options, providers=["CPUExecutionProvider"])
