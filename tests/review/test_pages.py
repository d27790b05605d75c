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
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def visit():
    """Opens a page at a width, and checks that it asks for nothing else and fits."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)

        def open_page(path, width=1200):
            page, events = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("request", lambda request: events.append(request.url))
            page.on("console", lambda message: events.append(message.text))
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield open_page
        browser.close()


def test_a_cell_leads_to_its_mistakes_and_names_stay_text(visit, model_dir, tmp_path):
    model, folder = clvit.load(model_dir), write_digits(tmp_path / "test", {"0": 6, "1": 6}, 80)
    for index in (80, 81):
        (folder / f"0/{index}.png").rename(folder / f"1/{index}{MARKUP}.png")
    model.rename("0", MARKUP)
    model.evaluate(folder, report=tmp_path / "mistakes")
    model.audit(folder, report=tmp_path / "audit")
    shutil.rmtree(folder)
    titles = {"mistakes": f"1 taken for {MARKUP} (2)", "audit": f"1 → {MARKUP}?"}
    for name, title in titles.items():
        page = visit(tmp_path / name / "index.html", width=380)
        assert page.locator("#section1 img").count() == 2
        assert MARKUP in page.locator("#section1 img").first.get_attribute("alt")
        row = page.locator("tbody tr", has=page.get_by_role("rowheader", name="1", exact=True))
        assert row.locator("td").all_inner_texts() == ["2", "6", "", "", "8", "75%"]
        row.locator("td.wrong a").click()
        assert page.locator(":target h3").inner_text() == title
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
