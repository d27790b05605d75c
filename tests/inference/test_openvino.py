"""OpenVINO as the CPU's engine. `test_translation` has its checks on every network."""

import os
import subprocess
import sys

import numpy as np
import pytest

import clvit
from clvit.errors import UserError
from clvit.inference import runtime
from tests.helpers import ROOT
from tests.small_models import probabilities


@pytest.mark.parametrize(
    ("machine", "is_installed", "library"),
    [
        ("x86_64", True, "openvino"),
        ("x86_64", False, "onnxruntime"),
        ("arm64", True, "onnxruntime"),
    ],
)
def test_it_is_used_where_it_is_installed_on_x86(monkeypatch, machine, is_installed, library):
    monkeypatch.delenv("CLVIT_CPU_ENGINE")
    monkeypatch.setattr(runtime.platform, "machine", lambda: machine)
    monkeypatch.setattr(runtime.importlib.util, "find_spec", lambda _: is_installed or None)
    assert runtime.library() == library


@pytest.mark.parametrize(
    ("name", "message"), [("openvino", "pip install"), ("tensorrt", "onnxruntime or openvino")]
)
def test_an_engine_that_is_missing_is_named(monkeypatch, name, message):
    monkeypatch.setenv("CLVIT_CPU_ENGINE", name)
    monkeypatch.setattr(runtime.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=message):
        runtime.library()


@pytest.mark.slow
def test_a_folder_gets_the_same_answers_in_the_same_order(monkeypatch, model_dir, held_out):
    expected = probabilities(clvit.load(model_dir), held_out)
    monkeypatch.setenv("CLVIT_CPU_ENGINE", "openvino")
    np.testing.assert_allclose(probabilities(clvit.load(model_dir), held_out), expected, atol=1e-4)


@pytest.mark.slow
def test_its_telemetry_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('It was imported.')")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}

    def error_of(module):
        command = [sys.executable, "-c", f"import {module}"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    assert "It was imported" in error_of("openvino")
    assert not error_of("clvit.inference.graphs.openvino_sessions")


FORKING = """
import multiprocessing, sys
import clvit

def labels(_):
    return [answer.label for answer in model.predict(sys.argv[2])]

model = clvit.load(sys.argv[1])
first = labels(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(labels, [0]).get(60) == [first]
"""


@pytest.mark.slow
def test_a_process_that_has_predicted_can_fork(monkeypatch, model_dir, held_out):
    monkeypatch.setenv("CLVIT_CPU_ENGINE", "openvino")
    clvit.load(model_dir).predict(held_out)  # The graph is then cached, and needs no JAX.
    subprocess.run([sys.executable, "-c", FORKING, model_dir, held_out], cwd=ROOT, check=True)
