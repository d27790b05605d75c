import json
import shutil
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import clvit
from clvit.api.loading import open_model
from clvit.commands import main
from clvit.models import pretrained
from tests.helpers import ROOT, TINY, same
from tests.small_models import probabilities, small_model, write_digits


@pytest.fixture(params=["dinov2", "vit", "timm", "convit", "dytox"])
def source(request, runner, tmp_path):
    if request.param in ("convit", "dytox"):
        dytox = ("method=dytox_hc2d", "train.weight_decay=0.1") if request.param == "dytox" else ()
        return runner(TINY, *dytox)[1]
    model = small_model(f"model.weights={ROOT}/tests/golden/vit/{request.param}")
    model.learn(write_digits(tmp_path / "digits", dict.fromkeys("014", 8)))
    model.save(tmp_path / "model")
    return tmp_path / "model"


def test_both_forms_give_the_models_answers(source, held_out, tmp_path):
    model, out = clvit.load(source), tmp_path / "export"
    model.export(out)
    expected = probabilities(model, held_out)
    alone = shutil.copy(out / "model.safetensors", tmp_path / "alone.safetensors")
    np.testing.assert_allclose(probabilities(clvit.load(alone), held_out), expected, atol=1e-4)
    assert not any(
        word in name
        for name in safetensors.numpy.load_file(alone)
        for word in ("memory", "teacher", "slot")
    )

    program = jax.export.deserialize(bytearray((out / "model.jaxexport").read_bytes()))
    assert program.platforms == ("cpu", "cuda", "tpu")
    by_name = np.argsort(json.loads((out / "classes.json").read_text()))
    pixels = np.stack([*map(open_model(out)[0].backbone.pixels, sorted(held_out.rglob("*.png")))])
    for size in (1, 5):
        np.testing.assert_allclose(
            program.call(pixels[:size])[:, by_name], expected[:size], atol=1e-4
        )


@pytest.mark.parametrize("name", ["dinov2", "vit"])
def test_a_frozen_vit_is_written_as_transformers_wrote_it(name, tmp_path):
    original = ROOT / "tests/golden/vit" / name
    size = json.loads((original / "config.json").read_text())["image_size"]
    model = small_model(f"model.weights={original}", f"model.image_size={size}")
    model.learn(write_digits(tmp_path / "digits", dict.fromkeys("01", 2)))
    model.export(tmp_path / "export")
    ours, theirs = (
        pretrained.load(str(folder), size) for folder in (tmp_path / "export", original)
    )
    assert (ours.spec, ours.mean, ours.std) == (theirs.spec, theirs.mean, theirs.std)
    assert same(ours.params, theirs.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov2", "vit", "timm", "registers"])
def test_transformers_gives_the_same_answers(name, held_out, tmp_path):
    import transformers

    model = small_model(f"model.weights={ROOT}/tests/golden/vit/{name}")
    model.learn(write_digits(tmp_path / "digits", dict.fromkeys("014", 8)))
    model.export(tmp_path / "export")
    classify = transformers.pipeline("image-classification", str(tmp_path / "export"))
    for path in sorted(held_out.rglob("100.png")):
        theirs = {one["label"]: one["score"] for one in classify(str(path))}
        assert theirs == pytest.approx(model.predict(path, top_k=3)[0].top, abs=1e-3)


def test_an_export_names_no_path_and_records_its_jax(model_dir, tmp_path):
    assert main(["export", str(model_dir), f"--out={tmp_path}"]) == 0
    for path in tmp_path.iterdir():
        for private in (ROOT, sys.prefix, model_dir, "site-packages"):
            assert str(private).encode() not in path.read_bytes(), path.name
    program = jax.export.deserialize(bytearray((tmp_path / "model.jaxexport").read_bytes()))
    assert ".py" not in program.mlir_module()
    assert json.loads((tmp_path / "model.jaxexport.json").read_bytes())["jax"] == jax.__version__


def test_other_peoples_files_are_not_overwritten(model_dir, tmp_path):
    shutil.copytree(ROOT / "tests/golden/vit/vit", tmp_path / "theirs")
    with pytest.raises(clvit.UserError, match="another program's"):
        clvit.load(model_dir).export(tmp_path / "theirs")
    with pytest.raises(clvit.UserError, match="not a model or an export"):
        clvit.load(tmp_path / "theirs")
