"""Reads the manual's code blocks and commands."""

import re
import shlex

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_PROGRAM = re.compile(r"^\s*(?:srun )?(?:clvit|python main\.py) (.*)", re.MULTILINE)


def blocks(page):
    """Returns (language, code) pairs."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(code):
    """Returns the arguments of each line that starts clvit."""
    lines = _PROGRAM.findall(re.sub(r"\\+\n", "", code))
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]


def own_method():
    """Returns the file that the manual calls mine.py."""
    found = blocks(ROOT / "docs/benchmarks.md")
    return next(code for _, code in found if "class FeatureReplay" in code)
