"""Nested dicts of arrays, by path. Flax does the same, but importing it takes a second."""

from collections.abc import Mapping
from typing import Any


def flattened(tree: Any, separator: str = "/") -> dict[str, Any]:
    """Returns each leaf of a nested dict, or of a `ConfigDict`, by its path.

    >>> flattened({"head": {"bias": 0, "norm": {}}, "step": 1})
    {'head/bias': 0, 'step': 1}
    """
    flat: dict[str, Any] = {}
    for name, part in tree.items():
        if hasattr(part, "items"):
            inner = flattened(part, separator)
            flat |= {f"{name}{separator}{path}": leaf for path, leaf in inner.items()}
        else:
            flat[name] = part
    return flat


def nested(flat: Mapping[str, Any], separator: str = "/") -> dict[str, Any]:
    """Undoes `flattened`.

    >>> nested({"head/bias": 0, "step": 1})
    {'head': {'bias': 0}, 'step': 1}
    """
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        *parents, name = path.split(separator)
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = leaf
    return tree
