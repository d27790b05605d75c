import dataclasses
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import clvit
from clvit.api.loading import open_model
from clvit.classifier.predictor import Predictor
from clvit.commands import main
from clvit.config import default_config
from clvit.export import onnx_export
from clvit.heads import HEADS
from clvit.inference import runtime
from clvit.inference.graphs import primitives, sessions, writing
from tests.helpers import ROOT
from tests.small_models import small_model, write_digits


@pytest.fixture(scope="module")
def predictor(model_dir):
    return open_model(model_dir)[0]


@pytest.fixture(scope="module")
def pictures(held_out):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(held_out.rglob("*.png"))])


def embedded(stream, backbone, pictures):
    return np.stack([row for _, row in stream(pictures, backbone.pixels)])


@pytest.fixture(scope="module")
def embeddings(predictor, pictures):
    return embedded(predictor.backbone.stream_by_jax, predictor.backbone, pictures)


def test_an_export_answers_as_jax_does(
    model_dir, predictor, pictures, embeddings, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(pictures[-1]).resize((90, 70)).save("new.jpg")
    assert main(["export", str(model_dir), "--out=.", "--format=onnx", "--check-on=new.jpg"]) == 0
    assert "Your images: 1 of 1 labels are the same" in capsys.readouterr().out
    model = onnx.load("model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [one.domain for one in model.opset_import] == [""]
    about = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(about["classes"]) == [*"0146"]
    assert float(about["novelty_threshold"]) == predictor.threshold()
    beside = json.loads((tmp_path / "classes.json").read_bytes())
    assert beside == {"classes": [*"0146"], "novelty_threshold": predictor.threshold()}
    assert "Resize" not in {node.op_type for node in model.graph.node}

    session = sessions.start(model.SerializeToString())
    probabilities, novelty = session.run(["probabilities", "novelty"], {"image": pictures})
    np.testing.assert_allclose(probabilities, predictor.probabilities(embeddings), atol=1e-3)
    np.testing.assert_allclose(novelty, predictor.novelty(embeddings), rtol=0.02)

    (snippet,) = re.findall(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)
    exec(snippet, {})
    (answer,) = clvit.load(model_dir).predict("new.jpg")
    label, probability, _ = capsys.readouterr().out.split()
    assert (label, float(probability)) == ("6", pytest.approx(answer.probability, abs=1e-3))


def test_int8_is_close_and_ignores_the_rest_of_the_batch(
    model_dir, predictor, pictures, embeddings, tmp_path
):
    clvit.load(model_dir).export(tmp_path, format="onnx", int8=True)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session = sessions.start((tmp_path / "model.onnx").read_bytes())
    probabilities, novelty = session.run(["probabilities", "novelty"], {"image": pictures})
    assert (probabilities.argmax(1) == predictor.logits(embeddings).argmax(1)).all()
    assert not np.allclose(novelty, predictor.novelty(embeddings), rtol=1e-3)
    alone = [session.run(None, {"image": picture[None]})[1][0] for picture in pictures[::10]]
    np.testing.assert_allclose(alone, novelty[::10], rtol=1e-3)


@pytest.mark.parametrize("name", HEADS)
def test_every_head_is_translated_with_its_merged_classes(name, predictor, pictures, embeddings):
    config, labels = default_config(), np.repeat(range(4), 20)
    config.ranpac.units = config.anacp.units = config.wide.units = 30
    config.heads.refine_epochs = 0
    head, rng = HEADS[name](config, predictor.backbone.network), np.random.default_rng(0)
    inputs = head.inputs(embeddings)
    fitted = {"kernel": rng.normal(size=(inputs.shape[1], 4)), "bias": np.zeros(4)}
    detector = {}
    if head.can("solve"):
        kept = head.add(None, inputs, labels)
        fitted, detector = head.fit(kept, {}, 0), head.detector(kept, range(4))
    temperature = np.ptp(head.logits(head.served(fitted, range(4), 1), embeddings))
    own = Predictor(
        predictor.backbone, head, head.served(fitted, range(4), temperature), [*"abac"], detector
    )
    session = writing.session_of(onnx_export.graph(own, int8=False))
    probabilities, novelty, exported = session.run(
        None, {"image": np.stack([*map(own.backbone.pixels, pictures)])}
    )
    np.testing.assert_allclose(exported, embeddings, atol=1e-3)
    np.testing.assert_allclose(probabilities, own.probabilities(embeddings), atol=1e-3)
    np.testing.assert_allclose(novelty, own.novelty(embeddings), atol=0.01 * abs(novelty).max())


def test_a_wrong_translation_is_not_written(predictor, tmp_path, monkeypatch):
    monkeypatch.setitem(primitives.RULES, "sub", primitives.RULES["add"])
    with pytest.raises(clvit.UserError, match="does not answer as the model does"):
        onnx_export.write(predictor, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_only_its_own_files_are_replaced(predictor, model_dir, tmp_path):
    onnx_export.write(predictor, tmp_path)
    onnx_export.write(dataclasses.replace(predictor, names=[*"abcd"]), tmp_path)
    assert b'["a", "b", "c", "d"]' in (tmp_path / "model.onnx").read_bytes()
    (tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(clvit.UserError, match=r"another program's README\.md"):
        onnx_export.write(predictor, tmp_path)
    with pytest.raises(clvit.UserError, match="holds a model"):
        onnx_export.write(predictor, model_dir)


def test_an_onnx_export_is_not_taken_for_a_model(model_dir, tmp_path):
    clvit.load(model_dir).export(tmp_path, format="onnx")
    for path in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(clvit.UserError, match="is an ONNX export"):
            clvit.load(path)


@pytest.mark.parametrize(("first", "second"), [("onnx", "safetensors"), ("safetensors", "onnx")])
def test_one_folder_holds_one_model(first, second, model_dir, tmp_path, capsys):
    command = ["export", str(model_dir), f"--out={tmp_path}"]
    assert main([*command, f"--format={first}"]) == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main([*command, f"--format={second}"]) == 2
    assert f"holds model.{first}, and one folder holds one model" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_cannot_work_is_refused_early(predictor, model_dir, tmp_path, capsys):
    assert main(["export", str(model_dir), f"--out={tmp_path}", "--int8"]) == 2
    assert "Add --format=onnx" in capsys.readouterr().err
    huge = dataclasses.replace(predictor.backbone, params={"all": np.broadcast_to(0, 10**9)})
    with pytest.raises(clvit.UserError, match=r"at most 2 GB.*Add --int8"):
        onnx_export.write(dataclasses.replace(predictor, backbone=huge), tmp_path)


def test_both_engines_give_the_same_embeddings(predictor, pictures, embeddings):
    backbone = predictor.backbone
    assert backbone.cpu_runtime
    together = embedded(backbone.stream, backbone, pictures)
    np.testing.assert_allclose(together, embeddings, atol=1e-4)
    np.testing.assert_allclose(
        embedded(backbone.stream, backbone, pictures[:1]), together[:1], atol=1e-6
    )
    gaps = embedded(predictor.fast().backbone.stream, backbone, pictures) - together
    assert 1e-4 < np.linalg.norm(gaps) / np.linalg.norm(together) < 0.05


def test_jax_steps_in_for_what_has_no_translation(
    predictor, pictures, embeddings, cache, monkeypatch
):
    monkeypatch.delitem(primitives.RULES, "erf")
    backbone = dataclasses.replace(predictor.backbone)
    np.testing.assert_array_equal(embedded(backbone.stream, backbone, pictures[:2]), embeddings[:2])


def test_learn_leaves_frozen_work_to_the_runtime(tmp_path, cache, monkeypatch):
    monkeypatch.delattr("clvit.training.devices.map_batches")
    lesson = small_model().learn(write_digits(tmp_path / "digits", dict.fromkeys("01", 6)))
    assert lesson.accuracy == 100


def test_an_ordinary_export_keeps_the_novelty(model_dir, predictor, embeddings, tmp_path):
    clvit.load(model_dir).export(tmp_path)
    again = open_model(tmp_path)[0]
    np.testing.assert_allclose(again.novelty(embeddings), predictor.novelty(embeddings), rtol=1e-5)
    assert again.threshold() == predictor.threshold()
    (tmp_path / "novelty.safetensors").write_bytes(b"another model's")
    with pytest.raises(clvit.UserError, match="held no images out"):
        open_model(tmp_path)[0].threshold()


def test_a_damaged_or_unwritable_cache_changes_no_answer(predictor, pictures, cache):
    def answers():
        backbone = predictor.backbone
        engine = runtime.start(backbone.network, backbone.params, "float32")
        return embedded(engine.stream, backbone, pictures[:2])

    expected = answers()
    (kept,) = (cache / "graphs").iterdir()
    whole = kept.read_bytes()
    kept.write_bytes(whole[:-9])
    np.testing.assert_array_equal(answers(), expected)
    assert kept.read_bytes() == whole
    shutil.rmtree(cache)
    cache.touch()
    np.testing.assert_array_equal(answers(), expected)


def test_predict_starts_without_the_slow_libraries(model_dir, held_out):
    image = held_out / "4" / "100.png"
    clvit.load(model_dir).predict(image)  # This keeps the graph.
    command = [sys.executable, "-X", "importtime", ROOT / "main.py", "predict", model_dir, image]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[1].startswith(f"{image},4,")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    slow = {"jax", "onnx", "sklearn", "matplotlib", "scipy.linalg", "scipy.special"}
    assert "onnxruntime" in imported and not imported & slow
