import json
import shutil
import sys

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from clvit.errors import UserError
from clvit.models import classifier, networks, pretrained
from clvit.models.attention_maps import attention_maps
from tests.helpers import ROOT, golden, same, tiny_config

FOLDERS, EXPECTED = ROOT / "tests" / "golden" / "vit", golden("vit")
NEWER = "registers", "dinov3", "clip", "siglip"


def opened(source, side, dtype=jnp.float32):
    backbone = pretrained.load(str(source), side)
    model = networks.build(
        networks.initial(tiny_config(f"model.image_size={side}").model, 3, backbone),
        jnp.dtype(dtype).name,
    )
    pixels = np.random.default_rng(side).integers(256, size=(2, side, side, 3), dtype=np.uint8)
    return model, classifier.initial_params(model, 0, backbone), pixels


def features(source, side, dtype=jnp.float32):
    model, params, pixels = opened(source, side, dtype)
    return jax.jit(lambda params: model.using(params).features(pixels))(params)


@pytest.mark.parametrize("side", [12, 24])
@pytest.mark.parametrize("name", NEWER)
def test_the_other_families_match_transformers(name, side):
    expected = golden("families")[f"{name}_{side}"]
    np.testing.assert_allclose(features(FOLDERS / name, side), expected, atol=1e-4)


@pytest.mark.parametrize("side", [12, 16, 24])
@pytest.mark.parametrize("name", ["vit", "dino", "dinov2", "timm"])
def test_features_match_transformers_and_timm(name, side):
    np.testing.assert_allclose(
        features(FOLDERS / name, side), EXPECTED[f"{name}_{side}"], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056", 84),
        ("google/vit-base-patch16-224-in21k@b4569560a39a0f1af58e3ddaf17facf20ab919b0", 224),
    ],
)
def test_real_checkpoints_match_transformers(name, side):
    np.testing.assert_allclose(
        features(name, side), EXPECTED[f"{name.split('/')[1].split('@')[0]}_{side}"], atol=1e-4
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


def test_bare_half_precision_weights_as_ibot_has_them(tmp_path):
    def as_ibot(tensors):
        tensors |= {name: value.astype("f2") for name, value in tensors.items()} | {
            "masked_embed": np.zeros(1)
        }

    folder = edited(tmp_path, "timm", as_ibot)
    (folder / "config.json").unlink()
    weights = pretrained.load(str(folder), 16)
    with pytest.raises(UserError, match=r"Set model.mean and model.std"):
        networks.initial(tiny_config().model, 2, weights)
    stated = tiny_config("model.mean=0.1,0.2,0.3", "model.std=1,1,1").model
    assert networks.initial(stated, 2, weights).mean == (0.1, 0.2, 0.3)
    params = weights.params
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

    def offline(*arguments, **options):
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
    for source in ("someone/tiny", "someone/tiny@main", f"someone/tiny@{'0' * 40}"):
        model = opened(source, 16)[0]
        assert model.mean == (0.4, 0.5, 0.6)
        assert networks.describe(model).weights == f"someone/tiny@{'0' * 40}"


def with_json(tmp_path, name, file, **changes):
    path = edited(tmp_path, name, lambda tensors: None) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(path.parent)


@pytest.mark.parametrize(
    ("changes", "mean", "std"),
    [
        ({"do_normalize": False}, 0, 1),
        ({"image_mean": 0.5, "image_std": 0.25}, 0.5, 0.25),
        ({"image_mean": 127.5, "image_std": 51, "do_rescale": False}, 0.5, 0.2),
        ({"image_mean": 1, "image_std": 1, "rescale_factor": 1 / 127.5}, 0.5, 0.5),
    ],
)
def test_the_processors_normalisation_is_followed(tmp_path, changes, mean, std):
    loaded = pretrained.load(with_json(tmp_path, "vit", "preprocessor_config.json", **changes), 16)
    assert loaded.mean + loaded.std == pytest.approx((mean,) * 3 + (std,) * 3)


SQUARE, CROPS = {"height": 224, "width": 224}, {"do_center_crop": True}


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (CROPS | {"size": {"shortest_edge": 256}, "crop_size": SQUARE}, (0.875, False)),  # DINOv2
        (CROPS | {"size": 224, "crop_size": 224}, (1, False)),  # CLIP
        (CROPS | {"size": {"height": 256, "width": 256}, "crop_size": SQUARE}, (0.875, True)),
        ({"size": SQUARE}, (1, True)),  # SigLIP
        ({"size": 224}, (1, True)),  # ViT
        ({}, None),
    ],
)
def test_the_processors_resizing_is_read(tmp_path, processor, expected):
    folder = with_json(tmp_path, "vit", "preprocessor_config.json", **processor)
    assert pretrained.framing(folder) == expected


def test_timms_crop_is_read(tmp_path):
    folder = with_json(tmp_path, "timm", "config.json", pretrained_cfg={"crop_pct": 0.9})
    assert pretrained.framing(folder) == (0.9, False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("timm", {"architecture": "vit_base_patch16_rope_ape_224"}, "is timm's vit_base_patch16_r"),
        ("timm", {"model_args": {"norm_layer": "rmsnorm"}}, "by norm_layer"),
        ("vit", {"model_type": "vit_mae"}, "is a vit_mae model"),
        ("vit", {"auto_map": {}}, "code of its own"),
        ("vit", {"image_size": [8, 32]}, "not square"),
        ("vit", {"num_attention_heads": 3}, "do not divide"),
    ],
)
def test_a_lookalike_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        pretrained.load(with_json(tmp_path, name, "config.json", **changes), 16)


def test_shards_load_and_a_missing_one_is_named(tmp_path):
    folder = edited(tmp_path, "vit", lambda tensors: None)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    index = {name: f"part{place % 2}.safetensors" for place, name in enumerate(tensors)}
    for shard in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert same(*(pretrained.load(str(one), 16).params for one in (folder, FOLDERS / "vit")))
    (folder / "part1.safetensors").unlink()
    with pytest.raises(UserError, match=r"the shard part1\.safetensors is missing"):
        pretrained.load(str(folder), 16)


def test_pickled_weights_without_pytorch_say_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "pytorch_model.bin").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="pip install torch"):
        pretrained.load(str(tmp_path), 16)
