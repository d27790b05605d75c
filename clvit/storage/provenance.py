"""Says which code and libraries are running."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import platform
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from clvit.version import __version__

_PACKAGES = ("arcl_jax", "clvit", "hc2d_jax")
_LIBRARIES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "tensorflow-datasets",
    "grain",
    "clu",
    "ml-collections",
    "numpy",
    "pillow",
)


@functools.cache
def code_sha256(packages: tuple[str, ...] = _PACKAGES) -> str:
    """Digests the source. It is the same in a checkout and in the wheel that was built from it."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(path for package in packages for path in (root / package).rglob("*.py")):
        if "configs" not in path.relative_to(root).parts:  # Only the wheel has them here.
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def file_sha256(path: Path, earlier: str = "") -> str:
    """Digests a config file, and the user's own modules that it imports, directly or not.

    `earlier` is the digest of the config that it builds on, if that has one.
    """
    contents, waiting = {}, [(path.resolve(), "")]
    while waiting:
        file, package = waiting.pop()
        if file not in contents:
            contents[file] = file.read_bytes()
            for name in _imports(contents[file], package):
                waiting += _own_files(name)
    return hashlib.sha256(earlier.encode() + b"".join(sorted(contents.values()))).hexdigest()


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Yields each name that may be an imported module's, from inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _own_files(name: str) -> Iterator[tuple[Path, str]]:
    """Yields the file and the package of each module along a dotted name, if it is the user's."""
    installed = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    parts = name.split(".")
    for depth in range(0 if parts[0] in (*_PACKAGES, "__main__") else len(parts)):
        if not (spec := importlib.util.find_spec(".".join(parts[: depth + 1]))):
            return
        inside = [*(spec.submodule_search_locations or ())]
        place = Path(inside[0] if inside else spec.origin or "").resolve()
        if any(place.is_relative_to(Path(one).resolve()) for one in installed):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve(), spec.parent or ""
        if not inside:
            return


def versions(more: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the versions of clvit, Python, the libraries that shape results, and `more`."""
    own = {"clvit": __version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in (*_LIBRARIES, *more)}
