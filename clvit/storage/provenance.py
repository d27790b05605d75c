"""Says which code and libraries are running."""

import functools
import hashlib
import importlib.metadata
import inspect
import platform
import site
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def file_sha256(path: Path, namespace: Mapping[str, Any], earlier: str = "") -> str:
    """Digests a config file, and the user's own modules that it imports, directly or not.

    Args:
        path: The file.
        namespace: Its global names after it has run, and the config's values.
        earlier: The digest of the config that it builds on, if that has one.
    """
    installed = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    contents, waiting = {path.resolve(): path.read_bytes()}, [namespace]
    while waiting:
        for value in waiting.pop().values():
            module = inspect.getmodule(value)
            if not (module and (file := getattr(module, "__file__", None))):
                continue
            source = Path(file).resolve()
            is_theirs = module.__name__.partition(".")[0] not in (*_PACKAGES, "__main__")
            is_installed = any(source.is_relative_to(Path(one).resolve()) for one in installed)
            if is_theirs and not is_installed and source not in contents and source.is_file():
                contents[source] = source.read_bytes()
                waiting.append(vars(module))
    return hashlib.sha256(earlier.encode() + b"".join(sorted(contents.values()))).hexdigest()


def versions(more: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the versions of clvit, Python, the libraries that shape results, and `more`."""
    own = {"clvit": __version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in (*_LIBRARIES, *more)}
