"""Imports point one way, as the list in docs/contributing.md says."""

import ast
import graphlib
import re
import sys

import pytest

from tests.helpers import ROOT

LEAVES = {
    "hc2d_jax": {"jax", "optax", "numpy", "jaxtyping"},
    "arcl_jax": {"jax", "optax", "numpy", "jaxtyping", "einops", "flax"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{name.name}" for name in node.names)


def parts_in_order():
    layout = (ROOT / "docs/contributing.md").read_text().partition("## Layout")[2]
    items = re.findall(r"^- (`.*?`):", layout.partition("\n## ")[0], re.MULTILINE)
    return re.findall(r"`(\w+)(?:/|\.py)`", " ".join(items))


def test_each_part_imports_only_those_listed_before_it():
    order, wrong = parts_in_order(), set()
    for path in (ROOT / "clvit").rglob("*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        allowed = order[: order.index(part) + 1]
        for name in imported(path):
            package, _, rest = name.partition(".")
            if package == "clvit" and rest.partition(".")[0] not in allowed:
                wrong.add((str(path.relative_to(ROOT)), name))
    assert not wrong


def test_training_knows_no_method_and_no_model():
    names = {name for path in (ROOT / "clvit/training").glob("*.py") for name in imported(path)}
    assert not [name for name in names if name.startswith((*LEAVES, "clvit.models"))]


def test_the_libraries_import_only_what_they_declare():
    for package, declared in LEAVES.items():
        paths = (ROOT / package).glob("*.py")
        roots = {name.partition(".")[0] for path in paths for name in imported(path)}
        assert roots - sys.stdlib_module_names <= declared


def imported_at_run_time(node):
    """Includes the imports inside functions, but not those under TYPE_CHECKING."""
    if isinstance(node, ast.Import):
        yield from (name.name for name in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{name.name}" for name in node.names)
    is_for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from imported_at_run_time(child)


PACKAGES = [path.parent.relative_to(ROOT) for path in (ROOT / "clvit").glob("*/**/__init__.py")]


@pytest.mark.parametrize("package", sorted(PACKAGES), ids=str)
def test_no_package_has_an_import_cycle(package):
    """Each module is a node, and so is each subpackage as a whole."""
    folder, prefix = ROOT / package, ".".join(package.parts) + "."
    node_of = {
        path: path.relative_to(folder).parts[0].removesuffix(".py") for path in folder.rglob("*.py")
    }
    graph = {node: set() for node in node_of.values()}
    for path, node in node_of.items():
        for name in imported_at_run_time(ast.parse(path.read_text())):
            if name.startswith(prefix):
                first = name.removeprefix(prefix).partition(".")[0]
                graph[node] |= {first if first in graph else "__init__"} - {node}
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError names the modules.
