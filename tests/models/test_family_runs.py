import numpy as np
import pytest
from PIL import Image

import clvit
from clvit import commands
from clvit.learners.arcl import ARCL
from clvit.models import Bottleneck, Prefix, with_adapters
from clvit.training.checkpoints import Checkpoints
from tests.helpers import TINY_VIT, tiny_config
from tests.models.test_pretrained import FOLDERS

pytestmark = pytest.mark.slow


class Prompted(ARCL):
    def __init__(self, setup):
        model = with_adapters(setup.model, Prefix(2), Bottleneck(2))
        super().__init__(type(setup)(setup.config, model, setup.task_sizes))


@pytest.mark.parametrize(
    ("name", "method", "learner"),
    [("dinov3", "arcl", Prompted), ("siglip", "arcl", None), ("registers", "hc2d", None)],
)
def test_a_family_trains_explains_and_exports(name, method, learner, tmp_path):
    options = f"model.weights={FOLDERS / name}", f"method={method}", "head=concatenated"
    config = tiny_config(*options, "data.num_tasks=2", spec=TINY_VIT)
    config.learner = learner
    clvit.run(config, run := tmp_path / "run")
    if method == "arcl":
        masks, prefix = Checkpoints(run).restore()[1]["masks"]["total"], 3 * (name == "dinov3")
        assert masks.shape == (2, prefix + 16) and not masks[:, :prefix].any()
        assert masks[:, prefix:].any(axis=1).all()
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype="u1")
    Image.fromarray(pixels).save(image := tmp_path / "image.png")
    assert commands.main(["explain", str(run), str(image), f"--out={tmp_path / 'maps'}"]) == 0
    (model := clvit.load(run)).export(tmp_path / "export")
    assert (tmp_path / "export/config.json").exists() == (learner is None)
    exported = clvit.load(tmp_path / "export").predict(image, top_k=6)[0].top
    assert exported == pytest.approx(model.predict(image, top_k=6)[0].top, abs=1e-4)
