"""Settles the config with which a model learns, and refuses one that cannot work."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from clvit import heads, workdir
from clvit.config import checks, loading
from clvit.errors import UserError
from clvit.trained.saved import Trained

log = logging.getLogger(__name__)

_DEFAULT = "recommended"
_FEWEST_TO_TRAIN_ON = 50  # Images of a new class. Training has not been measured on fewer.
# What the model's weights and statistics were made with.
_FIXED = ("method", "learner", "head", "memory.shards")
_FIXED_PREFIXES = ("model.", "augment.eval_")


class Recipe(NamedTuple):
    """A config, and whether the user has left its method for each addition to choose."""

    config: ConfigDict
    is_automatic: bool


def choose(
    model: Trained | None, given: str | ConfigDict | None, overrides: Mapping[str, str]
) -> Recipe:
    """Returns the `given` config, or else the model's own or the default, with `overrides`."""
    is_left_open = given is None and "method" not in overrides and (not model or model.is_automatic)
    if given is None and model:
        if learner := model.config["learner"]:
            raise UserError(f"This model was made by {learner}. Give the --config that defines it.")
        given = model.recipe()
    if isinstance(given, ConfigDict):
        config = loading.overridden(given, overrides)
    else:
        config = loading.load(given or _DEFAULT, overrides).config
    checks.check(config)
    if model:
        _refuse_changes(model, config)
    return Recipe(config, is_left_open)


def for_addition(recipe: Recipe, new_class_sizes: Sequence[int]) -> ConfigDict:
    """Returns the config for one addition. An automatic recipe trains only where that pays."""
    if not recipe.is_automatic:
        return recipe.config
    if not _can_alternate(recipe.config):
        reason = "only a closed-form head with heads.carry could follow it"
    elif sum(size >= _FEWEST_TO_TRAIN_ON for size in new_class_sizes) < 2:
        reason = f"training wants two new classes of {_FEWEST_TO_TRAIN_ON} images or more"
    elif not _has_accelerator():
        reason = "on a CPU, training takes about ten times as long"
    else:
        log.info(
            "The backbone trains, since there are an accelerator and enough images. "
            "--config.method=frozen keeps it as it is."
        )
        return loading.overridden(recipe.config, {"method": "seq_ft"})
    log.info("The backbone stays frozen, since %s. --config.method=seq_ft trains it.", reason)
    return loading.overridden(recipe.config, {"method": "frozen"})


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _can_alternate(config: ConfigDict) -> bool:
    """Whether the head stays right when some additions train the backbone and some do not."""
    return config.head in heads.CLOSED_FORM and config.heads.carry


def _refuse_changes(model: Trained, config: ConfigDict) -> None:
    changes = workdir.changes(model.config, config)
    if _can_alternate(config) and {model.config["method"], config.method} == {"frozen", "seq_ft"}:
        del changes["method"]
    fixed = [
        line for key, line in changes.items() if key in _FIXED or key.startswith(_FIXED_PREFIXES)
    ]
    if fixed:
        lines = ["A model keeps the method, the head and the backbone that it began with:", *fixed]
        raise UserError("\n".join([*lines, "Leave these as they are, or make a new model."]))
