"""The manual's Python is run as it stands, and so are the commands of its first pages."""

import numpy as np
import pytest
from PIL import Image

import clvit
from clvit.classifier import saved
from clvit.commands import main
from clvit.config import loading
from clvit.storage import files
from tests.helpers import ROOT
from tests.manual import pages
from tests.small_models import SMALL, write_digits

PHASES = "train", "hc2d.separate", "hc2d.consolidate", "balance"
SHORT = "data.train_per_class=12", "data.test_per_class=4", *(f"{one}.epochs=1" for one in PHASES)


def follow(name, names=None):
    """Runs a page's blocks in order, and returns the names that its Python has made."""
    names = names or {}
    for language, code in pages.blocks(ROOT / "docs" / f"{name}.md"):
        if language == "python":
            exec(code, names)
        for words in pages.commands(code) if language == "sh" else ():
            assert main(words) == 0, words
    return names


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with the files that the manual names, in which every config is a small one."""
    load = loading.load

    def small(spec, overrides):
        changes = SMALL if load(spec, {}).config.model.weights else SHORT
        return load(spec, dict(change.split("=") for change in changes) | dict(overrides))

    monkeypatch.setattr(loading, "load", small)
    monkeypatch.chdir(tmp_path)
    for folder, digits in {"photos": "01", "more_photos": "46", "inbox": "6"}.items():
        write_digits(tmp_path / folder, dict.fromkeys(digits, 10))
    write_digits(tmp_path / "test_photos", dict.fromkeys("0146", 3), start=50)
    (exif := Image.Exif())[274] = 6  # Stored on its side, as phones do.
    Image.open(tmp_path / "test_photos/1/50.png").rotate(90).save("new.jpg", exif=exif, quality=95)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def test_every_page_with_python_is_followed():
    with_python = {page.stem for page in pages.PAGES if "python" in dict(pages.blocks(page))}
    tests = "".join(path.read_text() for path in (ROOT / "tests" / "manual").glob("test_*.py"))
    assert {
        page for page in with_python if f"def test_{page.replace('-', '_')}(" not in tests
    } == set()


@pytest.mark.slow
def test_getting_started(desk):
    follow("getting-started")
    assert "finetune" in (desk / "report" / "index.html").read_text()
    assert clvit.load("my_model").classes == ["0", "1", "4", "6"]


def test_own_images(desk):
    names = follow("own-images")
    (answer,) = clvit.load("shipped").predict("new.jpg")
    assert answer.label == names["classes"][names["probabilities"].argmax()] == "1"
    assert answer.probability == pytest.approx(float(names["probabilities"].max()), abs=1e-4)


@pytest.mark.slow
def test_review(desk):
    names = follow("review")
    assert names["why"].label == names["why"].nearest[0]["label"] == "1"
    assert names["group"].name == "group-01" and (desk / "candidates/group-01/0.png").exists()
    assert len([*desk.glob("sorted/_unknown/*")]) == 10 and len([*desk.glob("*/index.html")]) == 3


@pytest.mark.slow
def test_api(desk):
    names = follow("api")
    assert names["answer"].label == "1" and clvit.load("my_model").classes == [*"0146"]
    assert names["results"] == files.read_json(desk / "runs/small-memory/results.json")
    assert names["results"]["stored_images"] == 50
    assert (desk / "runs/small-memory/report.html").exists()


@pytest.mark.slow
def test_architecture(desk):
    names = follow("architecture")
    assert sorted(name for task in names["results"]["tasks"] for name in task) == [*"0123"]
    assert files.read_json(desk / "runs/weight_aligning/results.json")["method"] == "WeightAligning"
    example = (ROOT / "examples" / "weight_aligning.py").read_text()
    assert pages.blocks(ROOT / "docs" / "architecture.md")[1][1] in example
    kernel = saved.load(desk / "runs/weight_aligning").params["head"]["linear"]["kernel"]
    norms = np.linalg.norm(kernel, axis=0)
    assert norms[8:].mean() == pytest.approx(norms[:8].mean(), rel=1e-5)
