"""A trained model as an immutable value. `saved.py` writes it to a folder and reads it back."""

import bisect
import dataclasses
import datetime
import functools
import itertools
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from ml_collections import ConfigDict

from clvit.classifier.image_table import ImageTable
from clvit.classifier.markers import Markers
from clvit.storage.network import Network
from clvit.storage.store import Arrays

if TYPE_CHECKING:  # Listing or renaming classes need not wait for these imports.
    from clvit.heads.base import Head, HeadParams, HeadStats

Operation = Literal["run", "learn", "edit", "forget"]
_WITHOUT_DETAILS: dict[Operation, str] = {
    "run": "running its config",
    "learn": "learning images",
    "edit": "editing classes",
    "forget": "forgetting images",
}


@dataclasses.dataclass(frozen=True)
class Change:
    """One entry of a model's history.

    Attributes:
        date: The local time with its offset, in ISO 8601, or "" if it was not recorded.
        operation: The kind of change.
        description: What was done, such as "renaming a to b".
        classes: How many classes the model had afterwards.
    """

    date: str
    operation: Operation
    description: str
    classes: int


@dataclasses.dataclass(frozen=True, eq=False)
class SavedModel:
    """All that predicting and further learning need.

    Attributes:
        config: The recipe. A user's own learner is in it by name only. Copy it to change it.
        network: The architecture.
        names: The class of each column of the head. A removed class leaves None. A head that cannot
            merge classes keeps all their columns, under one name.
        task_sizes: How many columns each task added.
        temperature: The divisor of the logits.
        is_calibrated: Whether the temperature was fitted to held-out images.
        prior_temperature: The temperature at the time when training made the features of the
            held-out images stale. It serves as a prior in their place.
        former_names: The column of each name that a class had before it was renamed or merged.
        history: The changes that made this version, the oldest first.
        was_trained: Whether `learn` has trained the backbone. See `has_trained`.
        images: The images that it has learned.
        withdrawn: The markers of the images that it has forgotten or removed.
        params: The network's parameters.
        statistics: What each head keeps of the images, by the head's name. Only a run has several.
        heads: The parameters of each head, likewise.
        detector: The parameters of the novelty score.
        held_out: The scores of held-out images, from which `thresholds` are taken.
        learner_state: All else that the method keeps, such as a replay memory or ARCL's masks.
        commit: The commit that it was read from, if it was read from a folder.
    """

    config: ConfigDict
    network: Network
    names: list[str | None]
    task_sizes: list[int]
    temperature: float = 1.0
    is_calibrated: bool = False
    prior_temperature: float | None = None
    former_names: dict[str, int] = dataclasses.field(default_factory=dict)
    history: tuple[Change, ...] = ()
    was_trained: bool = False
    images: ImageTable = dataclasses.field(default_factory=ImageTable)
    withdrawn: Markers = dataclasses.field(default_factory=Markers)
    params: Arrays = dataclasses.field(default_factory=dict)
    statistics: dict[str, "HeadStats"] = dataclasses.field(default_factory=dict)
    heads: dict[str, "HeadParams"] = dataclasses.field(default_factory=dict)
    detector: "HeadParams" = dataclasses.field(default_factory=dict)
    held_out: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    learner_state: Arrays = dataclasses.field(default_factory=dict)
    commit: str = ""

    def replace(self, **fields: Any) -> "SavedModel":
        """Returns a copy with other values in these fields."""
        return dataclasses.replace(self, **fields)

    def with_change(self, operation: Operation, description: str) -> "SavedModel":
        """Adds an entry to its history, dated now."""
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        change = Change(now, operation, description, len(self.classes))
        return self.replace(history=(*self.history, change))

    @property
    def last_change(self) -> str:
        """What made this version, for a message."""
        return self.history[-1].description

    def without_past_names(self) -> "SavedModel":
        """Drops the names of sources and classes from its history, since they may be personal."""
        bare = (
            dataclasses.replace(one, description=_WITHOUT_DETAILS[one.operation])
            for one in self.history
        )
        return self.replace(history=tuple(bare))

    @functools.cached_property
    def classes(self) -> list[str]:
        """The names that it can answer with, in the order of learning."""
        return [name for name in dict.fromkeys(self.names) if name is not None]

    @functools.cached_property
    def columns(self) -> dict[str, int]:
        """The column that the images of each present or former class name belong to."""
        present = {name: column for column, name in reversed([*enumerate(self.names)]) if name}
        former = {
            old: present[name] for old, k in self.former_names.items() if (name := self.names[k])
        }
        return former | present

    @property
    def present_names(self) -> dict[str, str]:
        """The class that each present or former name stands for."""
        return {old: str(self.names[column]) for old, column in self.columns.items()}

    @property
    def live_columns(self) -> list[int]:
        """The columns that have a class."""
        return [column for column, name in enumerate(self.names) if name is not None]

    @property
    def additions(self) -> list[list[str]]:
        """The classes that each task added, leaving out tasks that added none."""
        ends = list(itertools.accumulate(self.task_sizes))
        additions: dict[int, list[str]] = {end: [] for end in ends if end}
        for name in self.classes:
            additions[ends[bisect.bisect_right(ends, self.columns[name])]].append(name)
        return list(additions.values())

    @property
    def class_of_image(self) -> dict[bytes, str]:
        """The class of each learned image, by its file digest."""
        pairs = zip(self.images.keys, self.images.labels, strict=True)
        return {key: name for key, label in pairs if (name := self.names[label])}

    @property
    def has_trained(self) -> bool:
        """Whether the backbone has trained on any images, in `learn` or in a run."""
        is_frozen = not self.config.learner and self.config.method in ("frozen", "auto")
        has_moved = self.images.features.is_carried.any() or "unaveraged" in self.learner_state
        return bool(self.was_trained or not is_frozen or has_moved)

    @functools.cached_property
    def head(self) -> "Head":
        """Its test-time head."""
        from clvit.heads import kind_of

        return kind_of(self.config.head)(self.config, self.network)

    @property
    def head_stats(self) -> "HeadStats":
        """What its own head keeps of the images."""
        return self.statistics.get(self.config.head, {})

    def with_head_stats(self, stats: "HeadStats") -> "SavedModel":
        """Replaces `head_stats`. Those of a run's other heads would be stale, and are dropped."""
        return self.replace(statistics={self.config.head: stats} if stats else {})

    def with_markers(self, markers: Markers) -> "SavedModel":
        """Adds `markers`, and then drops the marker of each image that the model has learned."""
        learned = itertools.chain(self.images.keys, self.images.pixel_keys)
        return self.replace(withdrawn=(self.withdrawn | markers).without(learned))

    def training_state(self) -> Arrays:
        """Returns the state that a learner's and a head's stages take."""
        own = {"params": self.params, "statistics": self.statistics, "heads": self.heads}
        return self.learner_state | {name: entry for name, entry in own.items() if entry}

    def with_training_state(self, state: Arrays) -> "SavedModel":
        """Undoes `training_state`."""
        rest = dict(state)
        own = {name: rest.pop(name, {}) for name in ("params", "statistics", "heads")}
        return self.replace(**own, learner_state=rest)

    def without_report_data(self) -> "SavedModel":
        """Drops what a run kept only for its report, which includes some test images."""
        for_report = ("diagnosis", "drift", "gallery")
        rest = {name: entry for name, entry in self.learner_state.items() if name not in for_report}
        return self.replace(learner_state=rest)
