"""Labelling on the pages in a real browser, through to `learn --relabel` of the saved table."""

import csv
import shlex
import shutil

import pytest

import clvit
from clvit.classifier import saved
from clvit.review import labelling
from tests.review.test_commands import run
from tests.small_models import small_model, write_digits

pytestmark = pytest.mark.slow

ODD_CLASS = '=1+1, "six" </script><script>alert(1)</script> é猫'
ODD_FILE = """=a, "b" 'c' <script> #1?%20\\ é猫.png"""


def card(page, section, name):
    return page.locator(f"#section{section} .card", has=page.get_by_text(name, exact=True))


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def download(page, path):
    """Saves the table by its key, from wherever the focus is."""
    with page.expect_download() as started:
        press(page, "s")
    assert started.value.suggested_filename == "clvit-labels.csv"
    started.value.save_as(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def labels_in(model):
    model = saved.load(model)
    return dict(zip(model.images.paths, model.class_of_image.values(), strict=True))


def test_an_audit_is_corrected_by_keyboard_and_learned(visit, tmp_path, monkeypatch, capsys):
    train = write_digits(tmp_path / "data/train", dict.fromkeys("046", 12))
    write_digits(tmp_path / "data/test", dict.fromkeys("046", 2), start=60)
    six, zero = (train / "6/3.png").rename(train / "4" / ODD_FILE), train / "4/zero.png"
    (train / "0/3.png").rename(zero)
    (model := small_model()).learn(tmp_path / "data")
    shutil.copy(zero, twin := train / "4/zero twin.png")
    model.rename("6", ODD_CLASS)
    model.save(folder := tmp_path / "my model")
    before = labels_in(folder)
    monkeypatch.chdir(tmp_path)
    assert run("audit", "my model", "data", "--report=audit") == 0

    page = visit(tmp_path / "audit/index.html", may_read=[six, zero, twin])
    assert page.locator("#section4 .card").count() == 36 + 1 + 6
    for _ in range(12):  # Past the links and the buttons at the top.
        if not page.locator(".card:focus").count():
            press(page, "Tab")
    press(page, "Space")
    page.locator("#viewer img").evaluate("image => image.decode()")
    assert page.locator("#viewer img").get_attribute("src").startswith("file:///")
    press(page, "Escape", "a", "ArrowRight", "a")  # The second is the first one's twin.
    assert page.locator("#status").inner_text() == "3 new labels"
    assert card(page, 4, ODD_FILE).locator("input").input_value() == ODD_CLASS

    card(page, 4, twin.name).get_by_text("Leave out").click()  # Its twin stays.
    card(page, 4, "0.png").first.focus()
    press(page, "x", "k", "Enter")
    page.keyboard.type("sux")  # Keys that are commands outside a field.
    press(page, "Enter", "u", "Enter")
    page.keyboard.type("null")
    page.reload()  # While the field still has the focus.
    assert page.locator("#status").inner_text() == "3 new labels, 1 kept, 2 left out"
    rows = download(page, table := tmp_path / "elsewhere/clvit-labels (1).csv")
    assert not any(row["clvit_label"].startswith("=") for row in rows)
    assert [row["split"] for row in rows].count("test") == 6
    assert "relabels 3 learned images" in page.locator("#effect").inner_text()
    learn, forget = (shlex.split(page.locator(one).inner_text()) for one in ("#learn", "#forget"))
    assert learn == ["clvit", "learn", str(folder), "~/Downloads/clvit-labels.csv", "--relabel"]

    monkeypatch.chdir("/")
    assert run("learn", folder, table, "--relabel") == 0
    assert "Relabelled 3 image(s)" in capsys.readouterr().out
    changes = {str(six): ODD_CLASS, str(zero): "0", str(train / "0/10.png"): "null"}
    assert labels_in(folder) == before | changes
    assert forget == ["clvit", "forget", str(folder), str(train / "0/0.png")]

    # The folders still have the old labels. A new page keeps the work, and says what differs.
    assert run("audit", folder, tmp_path / "data", f"--report={tmp_path}/again") == 0
    page = visit(tmp_path / "again/index.html")
    assert page.locator("#status").inner_text() == "3 new labels, 1 kept, 2 left out"
    assert f"Learned as {ODD_CLASS}" in card(page, 4, ODD_FILE).inner_text()


def test_groups_from_an_archive_are_named_and_learned(visit, model_dir, tmp_path):
    inbox = write_digits(tmp_path / "inbox", {"0": 10, "4": 10, "3": 14, "7": 9}, start=70)
    archive, model = shutil.make_archive(inbox, "zip", inbox), tmp_path / "model"
    shutil.copytree(model_dir, model)
    assert run("discover", model, archive, f"--out={tmp_path}/found") == 0
    page = visit(tmp_path / "found/index.html")
    assert page.locator(".card").count() == 43 and page.locator("#save").is_disabled()

    page.get_by_label("Name of group-01").fill("'=three")
    press(page, "Enter", "x", "Enter")
    page.keyboard.type("-1.0")
    press(page, "Enter", "ArrowDown", "r")
    page.locator("#section3 .accept-all").first.click()
    other = visit(tmp_path / "found/index.html")  # Two tabs do not overwrite each other's work.
    other.get_by_label("Name of group-02").fill("a; b")
    page.locator("#status", has_text="32 new labels").wait_for()
    page.reload()
    assert page.get_by_label("Name of group-01").input_value() == "'=three"
    download(page, table := tmp_path / "Downloads/clvit-labels.csv")
    lesson = clvit.load(model).learn(table, relabel=True)
    assert lesson.new_classes == {"'=three": 11, "-1.0": 2, "a; b": 9}
    assert lesson.improved_classes == {"0": 10} and not lesson.skipped

    press(page, "Escape")
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("#reset").click()
    assert page.locator("#status").inner_text() == "No changes yet"


def test_past_its_limits_a_page_reads_files_and_says_so(visit, tmp_path, monkeypatch):
    for name, limit in {"MOST_THUMBNAILS": 4, "MOST_IMAGES": 35, "FIRST_CARDS": 2}.items():
        monkeypatch.setattr(labelling, name, limit)
    folder = write_digits(tmp_path / "a #?% é", {"0": 20, "1": 20})
    (model := small_model()).learn(folder)
    (folder / "0/0.png").unlink()
    model.audit(report=tmp_path / "audit")
    no_storage = "Storage.prototype.setItem = () => { throw new DOMException('full') }"
    page = visit(tmp_path / "audit/index.html", may_read=folder.rglob("*.png"), before=no_storage)
    notices = " ".join(page.locator(".notice:visible").all_inner_texts())
    assert "pictures of 4 images" in notices and "the last 5 are" in notices
    assert card(page, 4, "0.png").first.locator("input").is_disabled()
    assert page.locator("#section4 .card").count() == 28
    for _ in range(4):  # Two more at a time, of the 4 and the 3 that are left.
        page.locator("#section4 .more:visible").first.click()
    assert page.locator("#section4 .card").count() == 35
    assert page.locator("#section4 img[src^='file:']").count() >= 31
    press(page, "x")
    assert page.locator("#unstored").is_visible()
    assert len(download(page, tmp_path / "table.csv")) == 33
