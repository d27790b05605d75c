"""Says which code and libraries are running."""

import functools
import hashlib
import importlib.metadata
import platform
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


def versions(more: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the versions of clvit, Python, the libraries that shape results, and `more`."""
    own = {"clvit": __version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in (*_LIBRARIES, *more)}
