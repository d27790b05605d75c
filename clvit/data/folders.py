"""Where `lifecycle/editing.py` finds how a class's name is spelled."""

from clvit.data.names import class_name

__all__ = ["class_name"]
