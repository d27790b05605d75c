import numpy as np
import pytest
from PIL import Image

import clvit
from clvit.models import pretrained
from clvit.training.checkpoints import Checkpoints
from examples.lora import SeqLoRA
from tests.helpers import TINY_VIT, dying_after_save, tiny_config


@pytest.mark.slow
def test_its_model_resumes_predicts_and_exports(tmp_path):
    config = tiny_config("data.num_tasks=2", "head=concatenated", spec=TINY_VIT)
    config.update(learner=SeqLoRA, checkpoint_seconds=0.0)
    whole = clvit.run(config, tmp_path / "whole")
    with dying_after_save(task=1, step=2):
        clvit.run(config, tmp_path / "cut")
    resumed = clvit.run(config, tmp_path / "cut")
    assert (resumed["resumes"], resumed["params_sha256"]) == (1, whole["params_sha256"])

    block = Checkpoints(tmp_path / "cut").restore()[1]["params"]["encoder"]["block0"]
    before = pretrained.load(config.model.weights, 16).params["encoder"]["block0"]
    assert np.array_equal(block["qkv_kernel"], before["qkv_kernel"])
    assert np.abs(block["adapters"]["lora"]["value"]["up"]).max() > 0.01

    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype="u1"))
    (model := clvit.load(tmp_path / "cut")).export(tmp_path / "export")
    exported = clvit.load(tmp_path / "export").predict(image, top_k=6)[0].top
    assert exported == pytest.approx(model.predict(image, top_k=6)[0].top, abs=1e-4)
