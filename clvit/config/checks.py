"""Refuses a bad config before anything is downloaded or trained."""

import fnmatch
import logging
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from clvit.config import conflicts, unused_keys
from clvit.config.defaults import default_config
from clvit.config.loading import departures, flatten, values_of
from clvit.data.augment.autoaugment import POLICIES
from clvit.data.images import decoder, pixel_ranges
from clvit.data.sources.hints import LAYOUTS
from clvit.errors import UserError
from clvit.heads import HEADS
from clvit.heads.own import is_head_class
from clvit.heads.ridge import MOST_UNITS
from clvit.learners.finetune import BACKBONE_PARAMETERS
from clvit.learners.methods import METHODS
from clvit.learners.optimizers import OPTIMIZERS, SHAPES

log = logging.getLogger(__name__)


class _Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    expected: str


def _one_of(choices: Collection[str]) -> _Rule:
    return _Rule(
        lambda value: value in choices,
        f"one of {', '.join(choice or 'empty' for choice in choices)}",
    )


def _each(kinds: tuple[type, ...], rule: _Rule, expected: str, length: int | None = None) -> _Rule:
    """Accepts a list that is empty, or has `length` values of those kinds."""
    return _Rule(
        lambda values: (
            (not values or length in (None, len(values)))
            and all(type(value) in kinds and rule.accepts(value) for value in values)
        ),
        expected,
    )


def _is_head(value: Any) -> bool:
    return value in HEADS if isinstance(value, str) else is_head_class(value)


_ANY = _Rule(lambda value: True, "")
_POSITIVE = _Rule(lambda value: 0 < value < math.inf, "above 0")
_NOT_NEGATIVE = _Rule(lambda value: 0 <= value < math.inf, "0 or more")
_BELOW_1 = _Rule(lambda value: 0 <= value < 1, "0 or more and below 1")
_FRACTION = _Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")

# The first pattern that matches a key decides. Any other number must not be negative.
_RULES = {
    "seed": _Rule(lambda value: 0 <= value < 2**32, "0 or more and below 2**32"),
    "method": _one_of(METHODS),
    "learner": _Rule(
        lambda value: value is None or callable(value), "a function from Setup to Learner"
    ),
    "head": _Rule(_is_head, f"one of {', '.join(HEADS)}, or a subclass of clvit.heads.Head"),
    "other_heads": _Rule(lambda heads: all(map(_is_head, heads)), f"a list of {', '.join(HEADS)}"),
    "logger": _Rule(
        lambda value: value is None or callable(value),
        "a function from the config's values to a function that takes the metrics",
    ),
    "heads.shrinkage": _FRACTION,
    "heads.carry_ridge": _POSITIVE,
    "*.units": _Rule(lambda value: 0 < value <= MOST_UNITS, f"from 1 to {MOST_UNITS}"),
    "fecam.shrinkage": _POSITIVE,
    "anacp.ridge": _POSITIVE,
    "*layers": _each((int,), _NOT_NEGATIVE, "a list of blocks, counted from 0"),
    "*length": _POSITIVE,
    "*.spread": _POSITIVE,
    "*.rank": _POSITIVE,
    "l2p.size": _POSITIVE,
    "l2p.picks": _POSITIVE,
    "l2p.features": _one_of(["prompts", "class"]),
    "coda_prompt.components": _POSITIVE,
    "inflora.energy": _FRACTION,
    "average.floor": _Rule(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "precision": _one_of(["auto", "bfloat16", "float32"]),
    "batch_size": _POSITIVE,
    "micro_batches": _POSITIVE,
    "data.source": _Rule(bool, "a data set's name or a path"),
    "data.layout": _one_of(LAYOUTS),
    "data.increment": _one_of(["classes", "domains"]),
    "data.domain_order": _each((int, str), _ANY, "a list of the domains' names"),
    "data.num_tasks": _POSITIVE,
    "data.task_sizes": _each((int,), _POSITIVE, "a list of whole numbers above 0"),
    "data.class_order": _each((int, str), _ANY, "a list of class names or labels"),
    "data.order": _one_of(["shuffled", "dytox"]),
    "data.split": _one_of(["test", "validation"]),
    "data.validation_fraction": _Rule(lambda value: 0 < value < 1, "between 0 and 1"),
    "data.device_memory_fraction": _BELOW_1,
    "pixels.range": _Rule(
        lambda value: (
            value in (pixel_ranges.BY_TYPE, pixel_ranges.AUTO) or bool(pixel_ranges.parse(value))
        ),
        "LOW:HIGH, such as 0:4095",
    ),
    "pixels.background": _one_of(decoder.BACKGROUNDS),
    "data.workers": _Rule(lambda value: value >= -1, "0 or more, or -1 to have it chosen"),
    "augment.crop": _one_of(["padded", "resized"]),
    "augment.policy": _one_of(["none", "randaugment", *POLICIES]),
    "augment.magnitude": _Rule(lambda value: 0 <= value <= 10, "from 0 to 10"),
    "augment.eval_crop": _FRACTION,
    "augment.least_area": _FRACTION,
    "augment.brightness": _BELOW_1,
    "model.weights": _ANY,
    "model.candidates": _each((str,), _Rule(bool, ""), "a list of values for model.weights"),
    "model.embedding": _one_of(["class", "joined", "auto"]),
    "model.drop_path": _BELOW_1,
    "model.stem": _one_of(["linear", "convolutional"]),
    "model.mean": _each((int, float), _ANY, "three numbers", length=3),
    "model.std": _each((int, float), _POSITIVE, "three numbers above 0", length=3),
    "model.*": _POSITIVE,
    "train.parameters": _one_of(BACKBONE_PARAMETERS),
    "train.optimizer": _one_of(OPTIMIZERS),
    "train.head_rate_factor": _POSITIVE,
    "train.head_start": _one_of(["random", "zero", "discriminant"]),
    "train.label_smoothing": _BELOW_1,
    "train.repeats": _POSITIVE,
    "memory.shards": _POSITIVE,
    "balance.epochs": _NOT_NEGATIVE,
    "balance.order": _one_of(["shuffled", "by_class"]),
    "hc2d.placement": _one_of(["during", "after", "only", "whole"]),
    "hc2d.base_loss": _one_of(["classification", "whole"]),
    "hc2d.lambda_unit": _one_of(["absolute", "gradient"]),
    "hc2d.anchor": _one_of(["per_head", "head_mean"]),
    "hc2d.tokens": _one_of(["shared", "newest"]),
    "hc2d.*_mass": _FRACTION,
    "arcl.reading": _one_of(["released", "paper"]),
    "arcl.axis": _one_of(["", "query", "key"]),
    "arcl.order": _one_of(["", "released", "paper"]),
    "arcl.threshold": _one_of(["", "released", "paper", "fixed"]),
    "arcl.maps": _one_of(["layerwise", "naive", "raw"]),
    "arcl.regions": _one_of(["attention", "non_attention", "random", "constant"]),
    "arcl.clip": _POSITIVE,
    "bic.held_out": _BELOW_1,
    "*.temperature": _POSITIVE,
    "*.epochs": _POSITIVE,
    "*.learning_rate": _POSITIVE,
    "*.schedule": _one_of(SHAPES),
}


def check(config: ConfigDict) -> None:
    """Raises a `UserError` that names the first bad value and what would do."""
    values = flatten(config)
    for key, default in flatten(default_config()).items():
        if key not in values:
            raise UserError(f"The config lacks {key}. Build it on clvit.config.default_config().")
        fallback = _NOT_NEGATIVE if isinstance(default, int | float) else _ANY
        rule = next(
            (_RULES[pattern] for pattern in _RULES if fnmatch.fnmatch(key, pattern)), fallback
        )
        if (values[key] is None and default is not None) or not rule.accepts(values[key]):
            raise UserError(
                f"{key}={values[key]} is not valid: it must be {rule.expected or 'set'}."
            )
    conflicts.check(config)


def warn_of_unused_keys(
    config: ConfigDict, typed: Collection[str], only_typed: bool = False
) -> None:
    """Names the keys that were set, on the command line or against the recipe, and are not read."""
    given = {*typed} if only_typed else {*typed, *departures(config)}
    for key, setting in unused_keys.find(values_of(config)).items():
        if key in given:
            log.warning("%s has no effect under %s.", key, setting)
