"""Settles the config with which a model learns, and refuses one that cannot work."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
from ml_collections import ConfigDict

from clvit.classifier.model import SavedModel
from clvit.config import checks, conflicts, loading, resuming
from clvit.data.images import pixel_ranges
from clvit.data.sources import names
from clvit.errors import UserError
from clvit.heads import HEADS
from clvit.heads.own import is_head_class
from clvit.learn import cropping

log = logging.getLogger(__name__)

_AUTO = "auto"  # The method that each addition settles anew, and the default config's name.
_FEWEST_TO_TRAIN_ON = 50  # Images of a new class. Training has not been measured on fewer.
# What the model's weights and statistics were made with.
_FIXED = ("method", "learner", "head", "memory.shards")
_FIXED_PREFIXES = ("model.", "augment.eval_", "pixels.")
# A model that keeps an average goes on with its own values of these, unless others are typed.
_AVERAGING = {"average.floor", "average.by_images", "heads.carry_ridge"}


def choose(
    model: SavedModel | None,
    given: str | ConfigDict | None,
    overrides: Mapping[str, str],
    pixel_range: str | Sequence[float] | None = None,
) -> ConfigDict:
    """Returns the `given` config, or else the model's own or the default, with `overrides`."""
    if pixel_range is not None:
        overrides = {**overrides, "pixels.range": pixel_ranges.as_text(pixel_range)}
    for key in overrides.keys() - set(loading.OPERATIONAL):
        if key == "heads.embed_again":
            raise UserError(f"{key} is for a run. `learn` does so with the images that it finds.")
        if key.startswith(("data.", "other_heads")):
            raise UserError(f"{key} is for a run. `learn` takes all new images of its folder.")
    if given is None and model:
        given = own(model)
    if isinstance(given, ConfigDict):
        config = loading.overridden(given, overrides)
    else:
        config = loading.load(given or _AUTO, overrides).config
    if any(map(is_head_class, [config.head, *config.other_heads])):
        raise UserError("A config's own head is for a run. Give `learn` one of the shipped heads.")
    typed = loading.departures(config) | {*overrides}
    if not model and typed & {*cropping.KEYS}:
        config.pixels.auto_crop = False
    if "model.weights" in typed and "model.candidates" not in typed:  # The user has chosen.
        config.model.candidates = ()
    if config.model.candidates and model and model.config.recipe != config.recipe:
        raise UserError(
            "A model keeps the pretrained network that it began with. To choose another, run "
            f"`clvit rebuild MODEL_DIR SOURCE... --config={config.recipe}`."
        )
    is_joined = bool(model.network.others) if model else conflicts.joins_backbones(config)
    if is_joined:
        config.method = "frozen" if config.method == _AUTO else config.method
        conflicts.check_ensemble(config)
    config.other_heads = ()  # Only a run scores them.
    config.measure.update(drift=False, pictures=False)
    checks.check(_with_method(config, "seq_ft") if config.method == _AUTO else config)
    checks.warn_of_unused_keys(config, overrides, only_typed=True)
    return _fitted_to(model, config, typed) if model else config


def own(model: SavedModel) -> ConfigDict:
    """Returns the model's recipe, unless that needs code of its maker's."""
    if learner := model.config.learner:
        raise UserError(f"This model was made by {learner}. Give the --config that defines it.")
    return model.config


def for_addition(
    recipe: ConfigDict, new_class_sizes: Sequence[int], unchecked: Callable[[], list[str]] = list
) -> ConfigDict:
    """Returns the config for one addition. The method "auto" trains only where that pays.

    `unchecked` finds the known classes that have no image left on which forgetting would show.
    """
    if recipe.method != _AUTO:
        return recipe
    if not _has_accelerator():  # Training is too slow there to be worth a mention.
        return _with_method(recipe, "frozen")
    if not _can_alternate(recipe):
        reason = "that needs a closed-form head and heads.carry"
    elif sum(size >= _FEWEST_TO_TRAIN_ON for size in new_class_sizes) < 2:
        reason = f"that needs two new classes of {_FEWEST_TO_TRAIN_ON} images or more"
    elif blind := unchecked():
        reason = f"no image of {names.listed(blind)} is at hand to show what training would forget"
    else:
        log.info(
            "The pretrained network is fine-tuned, since there are an accelerator and enough "
            "images. --config=frozen leaves it as it is."
        )
        return _with_method(recipe, "seq_ft")
    log.info("The pretrained network is used without fine-tuning, since %s.", reason)
    return _with_method(recipe, "frozen")


def frozen_baseline(recipe: ConfigDict, chosen: ConfigDict) -> ConfigDict | None:
    """Returns the frozen config, if "auto" chose to train and must show that it pays."""
    is_on_trial = recipe.method == _AUTO and chosen.method != "frozen" and recipe.train.on_trial
    return _with_method(recipe, "frozen") if is_on_trial else None


def _with_method(config: ConfigDict, method: str) -> ConfigDict:
    return loading.overridden(config, {"method": method})


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _can_alternate(config: ConfigDict) -> bool:
    """Whether the head stays right when some additions train the backbone and some do not."""
    head = HEADS[config.head]
    return head.can("solve") and head.can("carry") and config.heads.carry


def _fitted_to(model: SavedModel, config: ConfigDict, given: Collection[str]) -> ConfigDict:
    """Gives `config` the model's values of the fixed keys, or refuses if it asks for others."""
    stored = loading.values_of(model.config)
    config = loading.with_values(config, {"model.candidates": ()})  # It has chosen already.
    changes = resuming.changes(stored, config)
    methods = {model.config.method, config.method}
    if _can_alternate(config) and methods <= {_AUTO, "frozen", "seq_ft"}:
        changes.pop("method", None)
    if pixel_ranges.parse(config.pixels.range) and not pixel_ranges.parse(stored["pixels.range"]):
        changes.pop("pixels.range")  # It may be given a range once.
    if "pixels.auto_crop" in given:
        changes.pop("pixels.auto_crop", None)  # It changes no features of a model that exists.
    fixed = [key for key in changes if key in _FIXED or key.startswith(_FIXED_PREFIXES)]
    if {*fixed} & {"method", "learner", *given}:
        lines = [
            "A model keeps the method, the head and the backbone that it began with, "
            "and how it reads pixels:"
        ]
        lines += [changes[key] for key in fixed]
        raise UserError("\n".join([*lines, "Leave these as they are, or make a new model."]))
    kept = _AVERAGING - {*given} if model.config.average.floor < 1 else set()
    keys = {*fixed, *kept, *resuming.NORMALISATION}
    return loading.with_values(config, {key: stored[key] for key in keys})
