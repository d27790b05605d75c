"""A figure that links to a results file must be what that file says.

The link's title is the path of keys to it, and without one it is the last accuracy. A list stands
for its mean.
"""

import re

import numpy as np
import pytest

from clvit import files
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
    assert rows and all(LINK.search(cell) for row in rows for cell in row)
    assert not any(re.search(r"\d\.\d", LINK.sub("", cell)) for row in rows for cell in row)
