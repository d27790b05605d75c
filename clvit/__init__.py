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
    from clvit.api.estimator import Classifier
    from clvit.api.model import Lesson, Model, Withdrawal, combine, load
    from clvit.api.reading import (
        Change,
        Embeddings,
        Evaluation,
        Explanation,
        Finding,
        Group,
        Neighbour,
        Prediction,
    )
    from clvit.api.running import run

__all__ = [
    "Change",
    "Classifier",
    "Embeddings",
    "Evaluation",
    "Explanation",
    "Finding",
    "Group",
    "Lesson",
    "Model",
    "Neighbour",
    "Prediction",
    "UserError",
    "Withdrawal",
    "combine",
    "load",
    "run",
]

_MODULES = {  # Of `clvit.api`. The other names are in `reading`.
    "Classifier": "estimator",
    "run": "running",
    **dict.fromkeys(("Lesson", "Model", "Withdrawal", "combine", "load"), "model"),
}


def __getattr__(name: str) -> Any:
    """Imports JAX and scikit-learn only when they are needed, so that `import clvit` is quick."""
    if name in __all__:
        return getattr(importlib.import_module(f"clvit.api.{_MODULES.get(name, 'reading')}"), name)
    raise AttributeError(f"module 'clvit' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Lets a notebook complete the names that are not imported yet."""
    return sorted({*globals(), *__all__})
