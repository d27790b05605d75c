"""`clvit.Classifier`, in scikit-learn's own tools."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import clvit
from tests.helpers import ROOT, tiny_config
from tests.small_models import SMALL, small_model, write_digits

CONFIG = tiny_config(*SMALL, spec="frozen")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Six images of each of three digits."""
    folder = write_digits(tmp_path_factory.mktemp("digits"), dict.fromkeys("014", 6))
    return sorted(folder.rglob("*.png"))


@pytest.fixture(scope="module")
def pixels(paths):
    return np.stack([Image.open(path) for path in paths])


LABELS = np.repeat([10, -1, 2], 6)  # As text they sort in another order.


@pytest.fixture(scope="module")
def fitted(paths):
    return clvit.Classifier(CONFIG).fit(paths, LABELS)


def test_it_answers_as_a_model_does_for_images_in_any_form(fitted, paths, pixels):
    (model := small_model()).learn(paths, LABELS)
    expected = [[one.top[name] for name in ("-1", "2", "10")] for one in model.predict(paths, 3)]
    texts = np.array([*map(str, paths)])
    for images in (paths, texts, texts[:, None], pixels, [*map(Image.fromarray, pixels)]):
        np.testing.assert_allclose(fitted.predict_proba(images), expected, atol=1e-6)
    assert fitted.classes_.tolist() == [-1, 2, 10] and fitted.predict(paths).dtype == LABELS.dtype
    assert fitted.score(paths, LABELS) == 1 and fitted.score(paths, np.full(18, 2)) == 1 / 3
    assert fitted.predict_proba([]).shape == (0, 3)
    assert len(fitted.predict(pixels[:, :, :3, 0])) == 18  # `Model` would see one colour image.


@pytest.mark.parametrize(
    "labels", [[True, False, False], [3.0, 1.0, 2.0], ["", "group-01", "<NA>"], ["a", "a ", "As"]]
)
def test_labels_come_back_as_they_were_given(labels, pixels):
    given = np.repeat(labels, 6)
    answers = clvit.Classifier(CONFIG).fit(pixels, given).predict(pixels)
    assert answers.tolist() == given.tolist() and answers.dtype == given.dtype


def test_partial_fit_adds_classes_and_fit_starts_anew(fitted, paths):
    growing = clone(fitted).partial_fit(paths[:9], LABELS[:9], classes=[-1, 7, 10])
    assert growing.classes_.tolist() == [-1, 7, 10]
    probabilities = growing.partial_fit(paths[9:], LABELS[9:]).predict_proba(paths)
    assert growing.classes_.tolist() == [-1, 2, 7, 10] and not probabilities[:, 2].any()
    np.testing.assert_allclose(probabilities[:, [0, 1, 3]], fitted.predict_proba(paths), atol=1e-3)
    with pytest.raises(ValueError, match="Mix of label"):
        growing.partial_fit(paths[:1], ["seven"])
    with pytest.raises(clvit.UserError):
        growing.fit([b"broken", b"too"], [0, 1])
    assert growing.classes_.tolist() == [-1, 2, 7, 10]
    assert growing.fit(paths[:12], LABELS[:12]).model_.classes == ["-1", "10"]


def test_cross_validation_a_search_and_a_pipeline(paths, pixels):
    estimator = clvit.Classifier(CONFIG)
    assert is_classifier(estimator)  # So the folds are stratified, which these labels need.
    assert cross_val_score(estimator, paths, LABELS, cv=2, scoring="roc_auc_ovr").min() > 0.9
    pipeline = make_pipeline(FunctionTransformer(lambda X: X.reshape(-1, 8, 8, 3)), estimator)
    configs = [CONFIG, tiny_config(*SMALL, "head=class_mean", spec="frozen")]
    search = GridSearchCV(pipeline, {"classifier__config": configs}, cv=2, error_score="raise")
    rows = pixels.reshape(18, -1)
    assert search.fit(rows, LABELS).best_score_ > 0.8 and search.score(rows, LABELS) > 0.8


def test_mistakes_are_named(fitted, paths, pixels):
    with pytest.raises(NotFittedError):
        clone(fitted).predict(paths)
    for images, labels, cause in (
        (paths, LABELS[1:], "inconsistent numbers"),
        ([], [], "is empty"),
        (paths, LABELS / 3, "continuous"),
        (pixels.reshape(18, -1), LABELS, "height, width"),
        (str(paths[0]), LABELS, "several images"),
    ):
        with pytest.raises(ValueError, match=cause):
            clone(fitted).fit(images, labels)
    with pytest.raises(clvit.UserError, match=r"Cannot decode images\[1\]"):
        fitted.predict([paths[0], b"broken"])
    with pytest.raises(clvit.UserError, match="not a dict"):
        clvit.Classifier({"head": "wide"}).fit(paths, LABELS)
    with pytest.raises(clvit.UserError, match=r"config whose pixels\.range"):
        clone(fitted).fit(pixels / 128 - 1, LABELS)
    ranged = clvit.Classifier(tiny_config(*SMALL, "pixels.range=-1:1", spec="frozen"))
    assert ranged.fit(pixels / 128 - 1, LABELS).score(pixels / 128 - 1, LABELS) == 1
    with pytest.raises(clvit.UserError, match="is a folder"):
        fitted.predict([paths[0].parent])
    (renamed := pickle.loads(pickle.dumps(fitted))).model_.rename("2", "two")
    with pytest.raises(clvit.UserError, match="not in classes_, such as two"):
        renamed.predict(paths)


def test_an_export_that_has_predicted_pickles(model_dir, paths, tmp_path):
    clvit.load(model_dir).export(tmp_path / "export")
    answers = (model := clvit.load(tmp_path / "export")).predict(paths[:2], fast=True)
    shutil.rmtree(tmp_path / "export")
    assert pickle.loads(pickle.dumps(model)).predict(paths[:2]) == answers


def test_importing_clvit_imports_nothing_heavy():
    code = "import sys, clvit; assert 'Classifier' in dir(clvit); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"sklearn", "jax", "numpy"} & {*modules}


@pytest.mark.slow
def test_a_pickle_works_in_another_process_with_all_its_files_gone(pixels, tmp_path, monkeypatch):
    work = tmp_path / "work"
    monkeypatch.setenv("CLVIT_CACHE", str(work / "cache"))
    weights = shutil.copytree(ROOT / "tests/golden/vit/dinov2", work / "weights")
    (config := work / "recipe.py").write_text(
        "from clvit.config import load_config\n"
        "def get_config():\n"
        "    config = load_config('frozen')\n"
        f"    config.model.update(weights={str(weights)!r}, image_size=16)\n"
        "    return config\n"
    )
    paths = sorted(write_digits(work / "photos", {"0": 6, "1": 6}).rglob("*.png"))
    estimator = clvit.Classifier(str(config)).fit(paths, LABELS[:12])
    message = pickle.dumps((estimator, estimator.predict_proba(pixels), pixels, LABELS))
    shutil.rmtree(work)
    code = (
        "import pickle, sys, numpy as np\n"
        "estimator, expected, X, y = pickle.load(sys.stdin.buffer)\n"
        "np.testing.assert_allclose(estimator.predict_proba(X), expected, atol=1e-5)\n"
        "print(estimator.partial_fit(X[12:], y[12:]).predict(X).tolist())"
    )
    out = subprocess.check_output([sys.executable, "-c", code], input=message, cwd=ROOT)
    assert out.decode().strip() == str(LABELS.tolist())
