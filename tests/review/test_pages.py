"""The pages, in a real browser."""

import shutil

import numpy as np
import pytest

import clvit
from clvit.data.images.decoder import Decoding
from clvit.review import pages
from tests.review.test_mathematics import scores_of
from tests.small_models import write_digits

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)">&amp;'


def test_a_cell_leads_to_its_mistakes_and_names_stay_text(visit, model_dir, tmp_path):
    model, folder = clvit.load(model_dir), write_digits(tmp_path / "test", {"0": 6, "1": 6}, 80)
    for index in (80, 81):
        (folder / f"0/{index}.png").rename(folder / f"1/{index}{MARKUP}.png")
    model.rename("0", MARKUP)
    model.evaluate(folder, report=tmp_path / "mistakes")
    model.audit(folder, report=tmp_path / "audit")
    shutil.rmtree(folder)
    targets = {"mistakes": f"1 taken for {MARKUP} (2)", "audit": f"Accept {MARKUP}"}
    for name, text in targets.items():
        page = visit(tmp_path / name / "index.html", width=380)
        assert page.locator("#section1 img").count() == 2
        assert MARKUP in page.locator("#section1 [title]").first.get_attribute("title")
        row = page.locator("tbody tr", has=page.get_by_role("rowheader", name="1", exact=True))
        assert row.locator("td").all_inner_texts() == ["2", "6", "", "", "8", "75%"]
        row.locator("td.wrong a").click()
        assert text in page.locator(":target").inner_text()
        assert 0 <= page.locator(":target").bounding_box()["y"] < 800


def test_500_classes_can_be_read(visit, tmp_path):
    scores = scores_of(500, np.random.default_rng(0))
    path = pages.write(tmp_path, "Many", {}, [], Decoding(8), scores)
    page = visit(path)
    assert path.stat().st_size < 1e6
    names = page.eval_on_selector_all(
        "tbody th bdi",
        """all => all.map(one => [one.textContent, one.getBoundingClientRect().top,
            one.scrollWidth <= one.clientWidth, parseFloat(getComputedStyle(one).fontSize)])""",
    )
    texts, tops, are_whole, sizes = zip(*names, strict=True)
    assert sorted(texts) == sorted(scores.classes) and all(are_whole)
    assert np.diff(tops).min() > max(sizes) and min(sizes) >= 12
    assert page.eval_on_selector_all(
        ".block", "all => all.every(b => b.scrollWidth <= b.clientWidth)"
    )
    page.locator("svg a").nth(9).click()
    assert page.locator(":target thead th").first.inner_text() == "Block 10"
    assert page.locator("#reliability circle").count() == 8
