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

FLOWERS = {"0": "daisy", "1": "roses", "4": "tulips"}  # Digits play the manual's classes.
PHASES = "train", "hc2d.separate", "hc2d.consolidate", "balance"
SHORT = "data.train_per_class=12", "data.test_per_class=4", *(f"{one}.epochs=1" for one in PHASES)


def follow(name, names=None, runs_commands=True):
    """Runs a page's blocks in order, and returns the names that its Python has made."""
    names = names or {}
    (page,) = (page for page in pages.PAGES if page.stem == name)
    for language, code in pages.blocks(page):
        if language == "python":
            exec(code, names)
        for words in pages.commands(code) if language == "sh" and runs_commands else ():
            # The small backbone stands in for one that would have to be downloaded.
            assert main([word for word in words if "model.weights" not in word]) == 0, words
    return names


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with the files that the manual names, in which every config is a small one."""
    load = loading.load

    def small(spec, overrides):
        model = load(spec, {}).config.model
        changes = SMALL if model.weights else SHORT
        changes += (f"model.candidates={SMALL[0].partition('=')[2]}",) * bool(model.candidates)
        return load(spec, dict(change.split("=") for change in changes) | dict(overrides))

    monkeypatch.setattr(loading, "load", small)
    monkeypatch.chdir(tmp_path)
    for folder, digits in {"photos": "01", "more_photos": "4", "inbox": "6"}.items():
        write_digits(tmp_path / folder, dict.fromkeys(digits, 10))
    write_digits(tmp_path / "test_photos", dict.fromkeys("014", 3), start=50)
    (exif := Image.Exif())[274] = 6  # Stored on its side, as phones do.
    Image.open(tmp_path / "test_photos/1/50.png").rotate(90).save("new.jpg", exif=exif, quality=95)
    for folder in [*tmp_path.glob("*photos/*")]:
        folder.rename(folder.with_name(FLOWERS[folder.name]))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def test_every_page_with_python_is_followed():
    with_python = {page.stem for page in pages.PAGES if "python" in dict(pages.blocks(page))}
    tests = "".join(path.read_text() for path in (ROOT / "tests" / "manual").glob("test_*.py"))
    names = {page.lower().replace("-", "_") for page in with_python}
    assert {name for name in names if f"def test_{name}(" not in tests} == set()


def test_readme(desk, capsys):
    follow("README")
    assert capsys.readouterr().out == dict(pages.blocks(pages.PAGES[0]))["text"]


@pytest.mark.slow
def test_quick_start(desk):
    follow("quick-start")
    assert "finetune" in (desk / "report" / "index.html").read_text()
    assert clvit.load("my_model").classes == [*FLOWERS.values()]


def test_your_images(desk):
    names = follow("your-images")
    assert names["answer"].label == "roses" and len(names["answer"].top) == 2
    assert clvit.load("my_model").classes == [*FLOWERS.values()]


@pytest.mark.slow
def test_reviewing(desk):
    names = follow("reviewing")
    assert names["why"].label == "rose" and names["model"].classes == ["daisy", "rose"]
    assert names["groups"][0].name == "group-01" and (desk / "candidates/group-01/0.png").exists()
    assert len([*desk.glob("*/index.html")]) == 3
    assert saved.image_counts(desk / "both") == [9, 10, 10]  # One daisy was forgotten.


@pytest.mark.slow
def test_deploying(desk, capsys):
    assert main(["learn", "my_model", "photos"]) == 0
    names = follow("deploying")
    assert capsys.readouterr().out.splitlines().count("roses") == 2  # From ONNX, and from JAX.
    (answer,) = clvit.load("shipped").predict("new.jpg")
    assert answer.probability == pytest.approx(float(names["probabilities"].max()), abs=0.01)


@pytest.mark.slow
def test_benchmarks(desk):
    names = follow("benchmarks", runs_commands=False)  # They take hours.
    assert names["results"] == files.read_json(desk / "runs/small-memory/results.json")
    assert names["results"]["stored_images"] == 50
    assert (desk / "runs/small-memory/report.html").exists()


@pytest.mark.slow
def test_a_method_of_ones_own_reaches_a_table_against_two_rivals(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(pages.own_method())
    commands = pages.commands((ROOT / "docs/benchmarks.md").read_text())
    (smoke,) = (words for words in commands if "--out=runs/smoke" in words)
    assert main([*smoke, "--config.data.source=digits"]) == 0
    rows = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]
    assert {"Feature replay", "DER++", "iCaRL"} <= {*rows}


@pytest.mark.slow
def test_the_example_of_weight_aligning(desk):
    assert main(["--config=examples/weight_aligning.py"]) == 0
    assert files.read_json(desk / "runs/weight_aligning/results.json")["method"] == "WeightAligning"
    kernel = saved.load(desk / "runs/weight_aligning").params["head"]["linear"]["kernel"]
    norms = np.linalg.norm(kernel, axis=0)
    assert norms[8:].mean() == pytest.approx(norms[:8].mean(), rel=1e-5)
