"""Teaches a Vision Transformer new classes without losing the old ones.

model = clvit.Model()  # Or clvit.load("my_model").
model.learn("photos")
model.predict("new.jpg")
model.save("my_model")
"""

import importlib
from typing import TYPE_CHECKING, Any

from clvit.errors import UserError
from clvit.version import __version__ as __version__

if TYPE_CHECKING:
    from clvit.api.model import (
        Evaluation,
        Explanation,
        Finding,
        Group,
        Lesson,
        Model,
        Prediction,
        Withdrawal,
        combine,
        load,
        run,
    )

__all__ = [
    "Evaluation",
    "Explanation",
    "Finding",
    "Group",
    "Lesson",
    "Model",
    "Prediction",
    "UserError",
    "Withdrawal",
    "combine",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    """Imports JAX only when it is needed, so that `clvit --help` does not wait for it."""
    if name in __all__:
        return getattr(importlib.import_module("clvit.api.model"), name)
    raise AttributeError(f"module 'clvit' has no attribute {name!r}")
