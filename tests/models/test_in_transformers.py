"""What needs transformers and PyTorch themselves. `make test-slow` installs them."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from clvit.models import LoRA, classifier, pretrained, to_transformers, with_adapters
from tests.helpers import same
from tests.models.test_adapters import as_if_trained
from tests.models.test_pretrained import FOLDERS, NEWER, features, opened

pytestmark = pytest.mark.slow


def their_features(model, pixels, *source, **options):
    import torch
    import transformers

    theirs, report = transformers.AutoModel.from_pretrained(
        *source, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    images = torch.tensor((pixels / 255 - model.mean) / model.std).permute(0, 3, 1, 2).float()
    return theirs(images).pooler_output.detach().numpy()


@pytest.mark.parametrize("name", NEWER)
def test_transformers_reads_each_family_with_its_lora_folded_in(name, tmp_path):
    model, params, pixels = opened(FOLDERS / name, 12)
    model = with_adapters(model, LoRA(2, ("query", "key", "value"), scale=0.5))
    params = as_if_trained(classifier.with_adapter_params(params, model, 0))
    spec, expected = model.encoder.spec, model.using(jax.device_put(params)).features(pixels)
    tensors = to_transformers.tensors(params, params["head"]["linear"], spec)
    tensors = {name: np.ascontiguousarray(leaf) for name, leaf in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(to_transformers.config(spec, 12, "abc")))
    np.testing.assert_allclose(their_features(model, pixels, tmp_path), expected, atol=1e-4)
    again, _ = to_transformers.read_back(tensors, spec, 12, name)
    np.testing.assert_allclose(
        model.using(jax.device_put(again)).features(pixels), expected, atol=1e-4
    )


def test_the_real_dinov2_with_registers():
    name, commit = (
        "facebook/dinov2-with-registers-small",
        "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    )
    model, _, pixels = opened(f"{name}@{commit}", 84)
    expected = their_features(model, pixels, name, revision=commit)
    np.testing.assert_allclose(features(f"{name}@{commit}", 84), expected, atol=1e-3)


def test_pickled_weights(tmp_path):
    import safetensors.torch
    import torch

    folder = shutil.copytree(FOLDERS / "dino", tmp_path / "dino")
    state = safetensors.torch.load_file(FOLDERS / "dino/model.safetensors")
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert same(*(pretrained.load(str(one), 16).params for one in (folder, FOLDERS / "dino")))
