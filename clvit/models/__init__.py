"""The networks, in Flax Linen, and adapters for them. Start at `classifier.py`."""

from clvit.models.adapters import Bottleneck, LoRA, Prefix, with_adapters

__all__ = ["Bottleneck", "LoRA", "Prefix", "with_adapters"]
