"""The networks, in Flax Linen. A method of your own may add these adapters to its model."""

from clvit.models.adapters import Bottleneck, LoRA, Prefix, with_adapters

__all__ = ["Bottleneck", "LoRA", "Prefix", "with_adapters"]
