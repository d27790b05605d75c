"""Chooses how a new model fits pictures into its square, under `pixels.auto_crop`."""

import logging
from collections.abc import Collection, Mapping

from ml_collections import ConfigDict

from clvit.config import default_config, loading
from clvit.data.sources import names
from clvit.errors import UserError
from clvit.models import pretrained

log = logging.getLogger(__name__)

KEYS = ("augment.eval_crop", "augment.eval_stretch")
LONG, _MANY_LONG = 2.0, 0.05  # Beyond 2:1, a square is less than half of the picture.
_RECIPES_OWN = "facebook/dinov2-small"  # The shipped recipes were tuned with their crop for it.

Aspects = Mapping[str, Collection[float]]  # Each picture's long side over its short, by class.


def are_many_long(aspects: Collection[float]) -> bool:
    """Whether a centre crop would lose most of many pictures."""
    long = sum(aspect > LONG for aspect in aspects)
    return long > 0 and long >= _MANY_LONG * len(aspects)


def for_new_model(recipe: ConfigDict, aspects: Aspects) -> ConfigDict:
    """Returns the recipe with its `KEYS` chosen."""
    weights = recipe.model.weights
    if _long_classes(aspects) or are_many_long([one for own in aspects.values() for one in own]):
        log.info("Many pictures are longer than 2:1, so the model stretches and does not crop.")
        chosen: pretrained.Framing | None = pretrained.Framing(crop=1.0, stretch=True)
    elif weights and not recipe.model.candidates and weights.partition("@")[0] != _RECIPES_OWN:
        chosen = pretrained.framing(weights)
    else:
        chosen = None
    return _with_values(recipe, chosen) if chosen else recipe


def refuse_cropping(recipe: ConfigDict, aspects: Aspects) -> None:
    """Raises if a model that chose to crop would see less than half of most of a class."""
    if not recipe.augment.eval_stretch and (long := _long_classes(aspects)):
        raise UserError(
            f"Most new pictures of {names.listed(long)} are longer than 2:1, and this model sees "
            "only the central square.\nTo keep whole pictures, first run `clvit rebuild MODEL_DIR "
            "SOURCE... --config.augment.eval_stretch=True`. To accept the crop, add "
            "--config.pixels.auto_crop=False."
        )


def reopened(recipe: ConfigDict) -> ConfigDict:
    """Returns the recipe with the default `KEYS`, so that a rebuilt model chooses them again."""
    usual = default_config().augment
    return _with_values(recipe, pretrained.Framing(usual.eval_crop, usual.eval_stretch))


def _long_classes(aspects: Aspects) -> list[str]:
    return [name for name, own in aspects.items() if 2 * sum(one > LONG for one in own) > len(own)]


def _with_values(recipe: ConfigDict, values: pretrained.Framing) -> ConfigDict:
    return loading.overridden(recipe, dict(zip(KEYS, map(str, values), strict=True)))
