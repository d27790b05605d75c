"""Continual learning for Vision Transformers. The command line is `clvit.commands`."""

__version__ = "0.1.0"
