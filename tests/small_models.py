import itertools

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from clvit import Model
from clvit.classifier import calibration, saved
from clvit.classifier.image_table import Features, ImageTable, as_digests
from clvit.classifier.model import SavedModel
from clvit.config.loading import overridden
from clvit.data.examples import digest
from tests.helpers import ROOT, tiny_config

DIGITS = load_digits()
# A colour for each digit, since the tests' backbones have random weights and cannot read.
TINTS = (
    95 * np.array([*itertools.product(range(3), repeat=3)])[[18, 6, 13, 8, 2, 20, 26, 0, 10, 24]]
)


def write_digits(root, counts, start=0):
    """Writes `counts[name]` images of each digit. A name's first character is its digit."""
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(start, start + count):
            image = DIGITS.images[DIGITS.target == int(name[0])][index]
            tinted = 4 * image[..., None] + TINTS[int(name[0])]
            Image.fromarray(np.uint8(tinted)).save(root / name / f"{index}.png")
    return root


# The default recipe on a small random ViT.
SMALL = (f"model.weights={ROOT}/tests/golden/vit/dinov2", "model.image_size=16")
FLAGS = [f"--config.{override}" for override in SMALL]


def small_model(*overrides):
    return Model(tiny_config(*SMALL, *overrides, spec="frozen"))


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("held_out"), dict.fromkeys("0146", 20), start=100)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A model of 0 and 1, and then of 4 and 6. Tests that change it take a copy."""
    root, model = tmp_path_factory.mktemp("model"), small_model()
    for names in ("01", "46"):
        model.learn(write_digits(root / names, dict.fromkeys(names, 30)))
        model.save(root / "model")
    return root / "model"


def probabilities(model, folder):
    """Returns a row for each image, with the classes in the order of their names."""
    predictions = model.predict(sorted(folder.rglob("*.png")), top_k=99)
    return np.array([[one.top[name] for name in sorted(one.top)] for one in predictions])


def recall(model, folder, name):
    return np.mean([one.label == name for one in model.predict(sorted((folder / name).iterdir()))])


def table_of(inputs, labels, was_trained_on=False):
    """A table of images that are nothing but their embeddings."""
    digests, rows = as_digests(digest(one.tobytes()) for one in inputs), np.arange(len(labels))
    features = Features.fresh(rows, inputs, np.broadcast_to(was_trained_on, len(rows)))
    return ImageTable(digests, labels, features=features)


def of_embeddings(model_dir, inputs, labels, names=None, head="cosine"):
    """The calibrated model of these embeddings, on that model's backbone, and its scores."""
    like, count = saved.load(model_dir, ["params"]), labels.max() + 1
    names, config = names or [*map(str, range(count))], overridden(like.config, {"head": head})
    model = SavedModel(config, like.network, names, [count], params=like.params)
    model = model.with_head_stats(model.head.add(None, inputs, labels))
    return calibration.calibrated(model.replace(images=table_of(inputs, labels)))
