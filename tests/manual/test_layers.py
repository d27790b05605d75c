"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib

from tests.helpers import ROOT


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("clvit"):
            yield from (f"{node.module}.{name.name}".split(".")[1] for name in node.names)


def test_no_two_parts_of_clvit_need_each_other():
    needs = {}
    for path in (ROOT / "clvit").rglob("*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        needs.setdefault(part, set()).update(set(imported(path)) - {part})
    order = [*graphlib.TopologicalSorter(needs).static_order()]  # A cycle raises.
    assert order.index("training") < order.index("heads") < order.index("learners")
