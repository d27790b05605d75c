"""Chooses how a new model fits pictures into its square, under `pixels.auto_crop`."""

import logging
from collections.abc import Collection

from ml_collections import ConfigDict

from clvit.config import default_config, loading
from clvit.models import pretrained

log = logging.getLogger(__name__)

KEYS = ("augment.eval_crop", "augment.eval_stretch")
LONG, _MANY_LONG = 2.0, 0.05  # Beyond 2:1, a square is less than half of the picture.
_RECIPES_OWN = "facebook/dinov2-small"  # The shipped recipes were tuned with their crop for it.


def are_many_long(aspects: Collection[float]) -> bool:
    """Whether a centre crop would lose most of many pictures, given long side over short side."""
    long = sum(aspect > LONG for aspect in aspects)
    return long > 0 and long >= _MANY_LONG * len(aspects)


def for_new_model(recipe: ConfigDict, aspects: Collection[float]) -> ConfigDict:
    """Returns the recipe with its `KEYS` chosen, given each picture's long side over its short."""
    weights = recipe.model.weights
    if are_many_long(aspects):
        log.info("Many pictures are longer than 2:1, so the model stretches and does not crop.")
        chosen: pretrained.Framing | None = pretrained.Framing(crop=1.0, stretch=True)
    elif weights and weights.partition("@")[0] != _RECIPES_OWN:
        chosen = pretrained.framing(weights)
    else:
        chosen = None
    return _with_values(recipe, chosen) if chosen else recipe


def reopened(recipe: ConfigDict) -> ConfigDict:
    """Returns the recipe with the default `KEYS`, so that a rebuilt model chooses them again."""
    usual = default_config().augment
    return _with_values(recipe, pretrained.Framing(usual.eval_crop, usual.eval_stretch))


def _with_values(recipe: ConfigDict, values: pretrained.Framing) -> ConfigDict:
    return loading.overridden(recipe, dict(zip(KEYS, map(str, values), strict=True)))
