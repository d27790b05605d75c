"""A figure that links to a results file must be what that file says.

The link's title is the path of keys to it, and without one it is the last accuracy. A list stands
for its mean.
"""

import collections
import re

import numpy as np
import pytest

from benchmarks import trust
from clvit.storage import files
from tests.helpers import ROOT
from tests.manual import pages

LINK = re.compile(r'\[([\d.]+)\]\((\S+\.json)(?: "(.*?)")?\)')


@pytest.mark.parametrize(
    ("page", "figure", "file", "keys"),
    [(page, *link) for page in pages.PAGES for link in LINK.findall(page.read_text())],
)
def test_it_is_the_files(page, figure, file, keys):
    value = files.read_json(page.parent / file)
    for key in (keys or "last_accuracy").split("/"):
        value = value[key]
    assert f"{np.mean(value):.{len(figure.partition('.')[2])}f}" == figure


def test_every_headline_figure_has_its_file():
    section = pages.PAGES[0].read_text().partition("## Measured")[2].partition("\n## ")[0]
    rows = [line.split(" | ")[1:] for line in section.splitlines() if line.startswith("| [")]
    measured = [cell for row in rows for cell in row if "published" not in cell]
    assert rows and all(LINK.search(cell) for cell in measured)
    assert not any(re.search(r"\d\.\d", LINK.sub("", cell)) for cell in measured)


def test_a_figure_stands_once_in_the_pages():
    """The README may repeat one as a headline."""
    links = (link[1:] for page in pages.PAGES[1:] for link in LINK.findall(page.read_text()))
    assert [link for link, count in collections.Counter(links).items() if count > 1] == []


def test_every_results_file_is_used():
    """The league's files also feed the table of published figures, and its report."""
    manual = "".join(page.read_text() for page in pages.PAGES)
    names = (path.relative_to(ROOT).as_posix() for path in ROOT.glob("results/*/*.json"))
    assert [name for name in names if name not in manual and "/league" not in name] == []


def test_the_table_of_trust_is_that_of_the_results_files():
    assert trust.table() in (ROOT / "docs/results.md").read_text()


def test_a_paper_scale_run_enters_it_by_how_near_it_is(tmp_path):
    for name, last in (("ranpac_frozen", 88.5), ("slca", 90.9)):  # Published: 89.0 and 91.53.
        (tmp_path / name / "seed0").mkdir(parents=True)
        files.write_json(tmp_path / name / "seed0/results.json", {"last_accuracy": last})
    assert "| 88.5 | matched |" in trust.table(tmp_path)
    assert "| 90.9 | differs |" in trust.table(tmp_path)
