"""Every option that can change an answer is held to `predict`, on every family of backbone."""

import json
import runpy
import shutil

import jax
import numpy as np
import pytest

import clvit
from clvit.classifier import saved
from clvit.commands import main
from clvit.inference.graphs import sessions
from tests.helpers import ROOT
from tests.small_models import small_model, write_digits

FAMILIES = sorted(path.name for path in (ROOT / "tests/golden/vit").iterdir())
QUICK = ("dinov2", "siglip")
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES if name not in QUICK]
# The digit 0 has two names, so its images are close calls. Those of 1 are clear.
CLASSES = ["0", "0b", "1"]


@pytest.fixture(scope="module", params=[*QUICK, *SLOW])
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    write_digits(root / "train", {"0": 12, "1": 12})
    write_digits(root / "train", {"0b": 12}, start=12)
    write_digits(root / "test", {"0": 12, "1": 12}, start=100)
    model = small_model(f"model.weights={ROOT}/tests/golden/vit/{request.param}")
    model.learn(root / "train")
    model.save(root / "model")
    return root


def predicted(model, paths, **options):
    answers = clvit.load(model).predict(paths, top_k=len(CLASSES), **options)
    return np.array([[one.top[name] for name in CLASSES] for one in answers])


def exported(folder, out, *flags):
    assert main(["export", str(folder / "model"), f"--out={out}", *flags]) == 0
    return runpy.run_path(str(out / "decode.py"))


def by_fast(folder, paths, out, monkeypatch):
    return predicted(folder / "model", paths, fast=True)


def by_jax(folder, paths, out, monkeypatch):
    monkeypatch.setattr("clvit.inference.runtime.start", lambda *arguments: None)
    return predicted(folder / "model", paths)


def by_bfloat16(folder, paths, out, monkeypatch):
    model = saved.load(shutil.copytree(folder / "model", out))
    model.config["precision"] = "bfloat16"
    monkeypatch.setattr(saved, "load", lambda *arguments, **options: model)
    return predicted(out, paths)


def by_safetensors(folder, paths, out, monkeypatch):
    exported(folder, out)
    return predicted(out, paths)


def by_jaxexport(folder, paths, out, monkeypatch):
    read_square = exported(folder, out)["read_square"]
    assert json.loads((out / "classes.json").read_bytes()) == CLASSES
    program = jax.export.deserialize(bytearray((out / "model.jaxexport").read_bytes()))
    return np.asarray(program.call(np.stack([*map(read_square, paths)])))


def by_onnx(folder, paths, out, monkeypatch, *flags):
    read_image = exported(folder, out, "--format=onnx", *flags)["read_image"]
    assert json.loads((out / "classes.json").read_bytes())["classes"] == CLASSES
    session = sessions.Session(out / "model.onnx")
    return session.run(None, {"image": np.stack([*map(read_image, paths)])})[0]


def by_onnx_int8(folder, paths, out, monkeypatch):
    # Images of 0 and 0b are near ties, whose labels any rounding flips, and that stops an export.
    return by_onnx(folder, paths, out, monkeypatch, "--int8", f"--check-on={folder / 'train/1'}")


# Each with the greatest difference in a probability, and whether it rounds.
WAYS = {
    by_fast: (0.05, True),
    by_jax: (1e-3, False),
    by_bfloat16: (0.1, True),
    by_safetensors: (1e-3, False),
    by_jaxexport: (1e-3, False),
    by_onnx: (0.01, False),
    by_onnx_int8: (0.05, True),
}


@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
def test_each_way_answers_as_predict_does(way, folder, tmp_path, monkeypatch):
    paths, (tolerance, rounds) = sorted((folder / "test").rglob("*.png")), WAYS[way]
    expected = predicted(folder / "model", paths)
    assert np.median(expected[:12].max(axis=1)) < 0.95
    found = way(folder, paths, tmp_path / "out", monkeypatch)
    np.testing.assert_allclose(found, expected, atol=tolerance)
    if rounds:
        assert abs(found - expected).max() > 1e-5
    if way is by_fast:
        np.testing.assert_array_equal(found.argmax(axis=1), expected.argmax(axis=1))
