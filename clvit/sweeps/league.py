"""The league's named sweeps: every method on CIFAR-100, and the same small search for each."""

from collections.abc import Mapping

from clvit.sweeps.entrants import CLOSED_FORM, FROM_SCRATCH, PRETRAINED, PROBE, Entrant, Search
from clvit.sweeps.jobs import Row, Sweep

_TEST_SEEDS, _SEARCH_SEEDS = (0, 1, 2), (3,)
_MEASURES = {"measure.drift": "false", "measure.pictures": "false", "measure.flops": "true"}
# What makes the recommended recipe's protocol that of arcl_cifar.
_VIT_B = {"model.weights": "timm/vit_base_patch16_224.augreg_in21k"}
# All of them must read the same features, in batches of one size, to share the feature cache.
_DINOV2_SMALL = {
    "model.weights": "facebook/dinov2-small",
    "batch_size": "250",
    "micro_batches": "1",
    "data.cache_joined": "true",
    "data.workers": "0",
    "pixels.colour_profiles": "false",
    "pixels.background": "white",
}


def _row(name: str, entrant: Entrant, variant: str, shared: Mapping[str, str]) -> Row:
    own = entrant.tuned if variant else _VIT_B if entrant.config == "recommended" else {}
    return Row(name, entrant.config + variant, {**entrant.overrides, **own, **shared, **_MEASURES})


def _on(entrant: Entrant, embedding: str, note: str) -> Entrant:
    overrides = {**entrant.overrides, "model.embedding": embedding}
    return entrant._replace(title=f"{entrant.title}, {note}", overrides=overrides, published=None)


def _trials(row: Row, search: Search, variant: str) -> list[Row]:
    """Returns the row on the validation split at each of the three values, the middle first."""
    middle = search.small if variant else search.paper
    others = (float(f"{other:.2g}") for other in (middle / search.factor, middle * search.factor))
    values = [f"{value:g}" for value in (middle, *others)]
    return [
        Row(
            f"{row.name}-{value}",
            row.config,
            {**row.overrides, search.key: value, "data.split": "validation"},
        )
        for value in values
    ]


def _with_search(
    name: str,
    title: str,
    entrants: Mapping[str, Entrant],
    variant: str,
    shared: Mapping[str, str],
    seeds: tuple[int, ...] = _TEST_SEEDS,
) -> dict[str, Sweep]:
    rows = [_row(name, entrant, variant, shared) for name, entrant in entrants.items()]
    searched = zip(rows, (entrant.search for entrant in entrants.values()), strict=True)
    trials = [trial for row, own in searched if own for trial in _trials(row, own, variant)]
    return {
        f"{name}{variant}": Sweep(title, rows, seeds),
        f"{name}_search{variant}": Sweep("Its search, on validation images", trials, _SEARCH_SEEDS),
    }


ENTRANTS = CLOSED_FORM | PRETRAINED | FROM_SCRATCH
# FeCAM takes what its search chose on all of CIFAR-100.
_HEADS = CLOSED_FORM | {"fecam": CLOSED_FORM["fecam"]._replace(overrides={"fecam.shrinkage": "3"})}
# clvit's recipe joins the mean patch token to the class token, so the rivals get it too.
ON_FEATURES = {
    **_HEADS,
    **{
        f"{name}_joined": _on(_HEADS[name], "joined", "with patch tokens")
        for name in ("fecam", "ranpac_frozen", "anacp")
    },
    "frozen_class": _on(CLOSED_FORM["frozen"], "class", "class token alone"),
    "probe": PROBE,
}
SWEEPS = {
    name: sweep
    for variant in ("", ":cpu", ":quick")
    for name, sweep in _with_search("league", "Every method", ENTRANTS, variant, {}).items()
} | _with_search(
    "league_frozen", "Heads on a frozen DINOv2-S", ON_FEATURES, "", _DINOV2_SMALL, seeds=(0,)
)
