import json
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from clvit.errors import UserError
from clvit.models import classifier, pretrained
from clvit.models.attention_maps import attention_maps
from tests.helpers import ROOT, golden, tiny_config

FOLDERS, EXPECTED = ROOT / "tests" / "golden" / "vit", golden("vit")


def opened(source, side, dtype=jnp.float32):
    backbone = pretrained.load(str(source), side)
    model = classifier.build(tiny_config(f"model.image_size={side}").model, 3, dtype, backbone)
    pixels = np.random.default_rng(side).integers(256, size=(2, side, side, 3), dtype=np.uint8)
    return model, classifier.initial_params(model, 0, backbone), pixels


def features(source, side, dtype=jnp.float32):
    model, params, pixels = opened(source, side, dtype)
    return jax.jit(lambda params: model.using(params).features(pixels))(params)


@pytest.mark.parametrize("side", [12, 16, 24])
@pytest.mark.parametrize("name", ["vit", "dino", "dinov2", "timm"])
def test_features_match_transformers_and_timm(name, side):
    np.testing.assert_allclose(
        features(FOLDERS / name, side), EXPECTED[f"{name}_{side}"], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side"), [("facebook/dinov2-small", 84), ("google/vit-base-patch16-224-in21k", 224)]
)
def test_real_checkpoints_match_transformers(name, side):
    np.testing.assert_allclose(
        features(name, side), EXPECTED[f"{name.split('/')[1]}_{side}"], atol=1e-4
    )


def test_bfloat16_is_close():
    assert (
        0
        < np.abs(features(FOLDERS / "dinov2", 16, jnp.bfloat16) - EXPECTED["dinov2_16"]).max()
        < 0.1
    )


def test_the_class_attention_is_the_sown_one_without_its_own_column():
    model, params, pixels = opened(FOLDERS / "vit", 16)
    maps, (_, over_patches) = jax.jit(
        lambda params: (
            attention_maps(model, params, pixels, per_head=True),
            model.using(params)(pixels, 3),
        )
    )(params)
    assert maps.shape == (2, 2, 2, 17, 17)
    row = maps[:, -1, :, 0, 1:]
    np.testing.assert_allclose(over_patches[:, 0], row / row.sum(-1, keepdims=True), atol=1e-6)


def edited(tmp_path, name, change):
    folder = shutil.copytree(FOLDERS / name, tmp_path / name)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "vit",
            lambda t: t.pop("vit.encoder.layer.1.output.dense.bias"),
            "lacks the tensor encoder.layer.1.output.dense.bias",
        ),
        (
            "vit",
            lambda t: t.pop("vit.encoder.layer.0.attention.attention.key.bias"),
            "lacks the tensor .*key.bias",
        ),
        (
            "dinov2",
            lambda t: t.pop("encoder.layer.0.layer_scale1.lambda1"),
            "lacks the tensor encoder.layer.0.layer_scale1",
        ),
        ("timm", lambda t: t.pop("blocks.0.ls1.gamma"), "lacks the tensor blocks.0.ls1.gamma"),
        ("timm", lambda t: t.update(reg_token=np.zeros(1)), "unexpected tensors: reg_token"),
        (
            "timm",
            lambda t: t.update({"norm.bias": np.zeros(3)}),
            r"norm.bias in the shape \(3,\), not \(16,\)",
        ),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, change, message):
    with pytest.raises(UserError, match=message):
        pretrained.load(str(edited(tmp_path, name, change)), 16)


def test_bare_half_precision_weights_as_ibot_has_them(tmp_path, caplog):
    def as_ibot(tensors):
        tensors |= {name: value.astype("f2") for name, value in tensors.items()} | {
            "masked_embed": np.zeros(1)
        }

    folder = edited(tmp_path, "timm", as_ibot)
    (folder / "config.json").unlink()
    model, params, _ = opened(folder, 16)
    assert model.mean == tiny_config().model.mean and "model.mean and model.std" in caplog.text
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}


def test_other_mistakes(tmp_path, monkeypatch):
    def refusal(source, side=16):
        with pytest.raises(UserError) as caught:
            pretrained.load(str(source), side)
        return str(caught.value)

    assert "multiple of 4" in refusal(FOLDERS / "vit", 18)
    assert "should hold model.safetensors" in refusal(tmp_path)
    assert "is not a folder" in refusal(tmp_path / "missing")
    folder = edited(tmp_path, "vit", lambda tensors: None)
    (folder / "config.json").write_text(json.dumps({"model_type": "swin"}))
    assert "is a swin model" in refusal(folder)

    def offline(*arguments):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert "Could not fetch model.weights=nobody/nothing: no route" in refusal("nobody/nothing")


def test_cached_weights_need_no_network(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(FOLDERS / "vit", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert pretrained.load("someone/tiny", 16).mean == (0.4, 0.5, 0.6)
