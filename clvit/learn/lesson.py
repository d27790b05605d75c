"""The account of one call of `learn`."""

import dataclasses
import logging
from typing import NamedTuple

from clvit.data.sources import names


class Trial(NamedTuple):
    """A value of `model.weights`, with its held-out accuracy in percent, its speed and its size."""

    weights: str
    accuracy: float
    images_per_second: float
    megabytes: float
    is_chosen: bool = False


@dataclasses.dataclass(frozen=True)
class Lesson:
    """What `learn` did. Printing it gives a few lines.

    Attributes:
        new_classes: The number of images of each class that the model did not have.
        improved_classes: The number of new images of each class that it had.
        known: How many images it had learned before.
        skipped: How many files were broken, had moved class or stood in two.
        method: What learned them, such as "frozen". Empty if there was nothing new.
        accuracy: In percent, on images that the model was not fitted to. None if there were none.
            On held-out images each class weighs the same, whatever its size.
        calibration_error: In points, on the same images.
        scored: How many images those were.
        scored_on: Which they were, in words.
        relabelled: How many images were moved to the class that they are in now.
        gone: When relabelling, the paths of learned images that the source no longer has.
        notes: In sentences, what else changed, what remains of a relabelled image's old class,
            and whether training was kept.
        withdrawn: How many images were left out because they had been forgotten or removed.
        warnings: In sentences, what looks wrong with the images or with the model.
        backbones: What `--config=best` measured of each pretrained network that it tried.
    """

    new_classes: dict[str, int]
    improved_classes: dict[str, int]
    known: int
    skipped: int
    method: str = ""
    accuracy: float | None = None
    calibration_error: float | None = None
    scored: int = 0
    scored_on: str = ""
    relabelled: int = 0
    gone: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    withdrawn: int = 0
    warnings: list[str] = dataclasses.field(default_factory=list)
    backbones: list[Trial] = dataclasses.field(default_factory=list)

    def log_warnings(self) -> None:
        """Writes `warnings` to the log."""
        for warning in self.warnings:
            logging.getLogger(__name__).warning("%s", warning)

    def __repr__(self) -> str:
        kinds = {
            "New classes": self.new_classes,
            "New images of known classes": self.improved_classes,
        }
        lines = [f"{kind}: {_listed(counts)}." for kind, counts in kinds.items() if counts]
        if self.relabelled:
            lines.append(f"Relabelled {self.relabelled:,} image(s).")
        if not lines:
            outcome = "" if self.notes else ", so the model is unchanged"
            lines.append(f"There was nothing new to learn{outcome}.")
        elif self.accuracy is None:
            lines.append("There were too few images or classes to say how well it does.")
        else:
            lines.append(
                f"Accuracy is {self.accuracy:.1f}% on {self.scored:,} {self.scored_on}. Its "
                f"probabilities are off by {self.calibration_error:.1f} points on average."
            )
        left = {"already learned": self.known, "skipped": self.skipped}
        if counts := [f"{count:,} {reason}" for reason, count in left.items() if count]:
            lines.append(f"Other images: {', '.join(counts)}.")
        if self.withdrawn:
            lines.append(
                f"Left out {self.withdrawn:,} image(s) that were forgotten or removed. --relearn "
                "learns them again."
            )
        if self.gone:
            lines.append(
                f"{len(self.gone):,} learned image(s) are gone from the source, and still in the "
                f"model: {names.few(self.gone)}. `clvit forget MODEL_DIR PATH...` withdraws them."
            )
        return "\n".join([*_table(self.backbones), *lines, *self.notes])


def _table(trials: list[Trial]) -> list[str]:
    if not trials:
        return []
    width = max(len("Pretrained network"), *(len(one.weights) for one in trials))
    rows = (
        f"{one.weights:<{width}}  {one.accuracy:>7.1f}%  {one.images_per_second:>8.1f}  "
        f"{one.megabytes:>5.0f}{'  chosen' * one.is_chosen}"
        for one in trials
    )
    return [
        f"{'Pretrained network':<{width}}  Accuracy  Images/s     MB",
        *rows,
        "The chosen one is the cheapest whose accuracy is within chance of the best.",
    ]


def _listed(counts: dict[str, int]) -> str:
    return names.listed((f"{name} ({count:,})" for name, count in counts.items()), 10)
