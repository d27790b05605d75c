"""Settles the config with which a model learns, and refuses one that cannot work."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from clvit import workdir
from clvit.config import checks, loading
from clvit.errors import UserError
from clvit.trained.saved import Trained

DEFAULT = "frozen"
# What the model's weights and statistics were made with.
_FIXED = ("method", "learner", "head", "model.", "memory.shards", "augment.eval_")


def choose(
    model: Trained | None, given: str | ConfigDict | None, overrides: Mapping[str, str]
) -> ConfigDict:
    """Returns the `given` config, or else the model's own or the default, with `overrides`."""
    if given is None and model:
        if learner := model.config["learner"]:
            raise UserError(f"This model was made by {learner}. Give the --config that defines it.")
        given = model.recipe()
    if isinstance(given, ConfigDict):
        config = loading.overridden(given, overrides)
    else:
        config = loading.load(given or DEFAULT, overrides).config
    checks.check(config)
    if model:
        changes = workdir.changes(model.config, config)
        if fixed := [line for key, line in changes.items() if key.startswith(_FIXED)]:
            lines = [
                "A model keeps the method, the head and the backbone that it began with:",
                *fixed,
            ]
            raise UserError("\n".join([*lines, "Leave these as they are, or make a new model."]))
    return config
