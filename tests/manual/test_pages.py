"""Every command of the manual is read as the real one would be, and every link is followed."""

import ast
import re

import pytest

from clvit import commands
from clvit.config import checks, loading
from clvit.learn import recipes
from tests.helpers import ROOT
from tests.manual import pages

PROGRAMS = sorted([*ROOT.glob("configs/**/*.py"), *ROOT.glob("examples/*.py")])


def shell_of(path):
    if path.suffix == ".py":
        return ast.get_docstring(ast.parse(path.read_text()))
    return "\n".join(code for language, code in pages.blocks(path) if language == "sh")


@pytest.mark.parametrize(
    "path",
    [path for path in (*pages.PAGES, *PROGRAMS) if pages.commands(shell_of(path))],
    ids=lambda path: path.name,
)
def test_its_commands_are_accepted(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "mine.py").write_text(pages.own_method())
    for words in pages.commands(shell_of(path)):
        command, arguments = commands._parse(words)
        if command is commands.train:
            checks.check(loading.load(arguments.config, arguments.overrides).config)
        elif command is commands.learn:
            recipes.choose(None, arguments.config, arguments.overrides)
        elif command is commands.sweep:
            for job in command._plan(arguments)[1]:
                checks.check(loading.load(job.config, job.overrides).config)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [*pages.PAGES, ROOT / "CHANGELOG.md", ROOT / "results/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_readme_lists_every_page():
    manual = pages.PAGES[0].read_text().partition("## Manual")[2]
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", manual, re.MULTILINE)
    assert sorted(listed) == [page.name for page in pages.PAGES[1:]]


def test_the_manual_stays_short():
    assert len(pages.PAGES) <= 15
    assert sum(len(page.read_text().split()) for page in pages.PAGES) <= 20_000


def test_the_code_names_only_pages_that_exist():
    packages = "arcl_jax", "benchmarks", "clvit", "configs", "examples", "hc2d_jax"
    code = "".join(path.read_text() for name in packages for path in (ROOT / name).rglob("*.py"))
    named = set(re.findall(r"docs/([\w-]+\.md)", code))
    assert named and named <= {page.name for page in pages.PAGES}
