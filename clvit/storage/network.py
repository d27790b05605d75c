"""A network's architecture as plain data. `models.networks` builds the Flax model from it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Network:
    """All that is needed to build a classifier, apart from its parameters.

    Attributes:
        kind: The backbone's family.
        spec: The sizes of the backbone, as the arguments of the family's `Spec`.
        columns: The number of outputs of the last layer, which may exceed the number of classes.
        image_size: The side of the square input, in pixels.
        mean: Each channel's mean, for pixels in [0, 1].
        std: Each channel's standard deviation.
        task_tokens: For DyTox, the number of classes that each task token serves.
        weights: The pretrained checkpoint as NAME@COMMIT, if it came from the Hugging Face Hub.
        is_joined: Whether the embedding is the class token followed by the mean patch token.
        adapters: The description of each adapter.
        others: Further frozen backbones, whose embeddings are appended to this one's.
    """

    kind: str
    spec: dict[str, Any]
    columns: int
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    task_tokens: tuple[int, ...] = ()
    weights: str = ""
    is_joined: bool = False
    adapters: tuple[dict[str, Any], ...] = ()
    others: tuple["Network", ...] = ()

    @property
    def embedding_width(self) -> int:
        """The number of features that a head reads."""
        return sum(self.embedding_widths)

    @property
    def embedding_widths(self) -> list[int]:
        """How many of those come from each backbone."""
        return [(2 if one.is_joined else 1) * one.spec["width"] for one in (self, *self.others)]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Network":
        """Reads what `dataclasses.asdict` gave, after JSON has turned its tuples into lists."""
        values: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**values | {"others": tuple(map(cls.from_json, stored.get("others", ())))})


def checkpoints_in(weights: str) -> list[str]:
    """Splits `model.weights` at each "+", unless that sign is part of a folder's name."""

    def is_folder(name: str) -> bool:
        return bool(name) and Path(name).expanduser().is_dir()

    def could_be_on_the_hub(name: str) -> bool:
        return name[:1].isalnum()

    parts = weights.split("+")
    are_checkpoints = all(could_be_on_the_hub(part) or is_folder(part) for part in parts)
    return parts if are_checkpoints and not is_folder(weights) else [weights]
