"""The league's methods with their published figures, and the sweeps that run and tune them."""

import dataclasses
from collections.abc import Mapping

from clvit.data.orders import SEED_1993_LABELS
from clvit.runs.sweeps.entrants import CLOSED_FORM, FROM_SCRATCH, PRETRAINED, PROBE, Entrant, Search
from clvit.runs.sweeps.jobs import Row, Sweep

_TEST_SEEDS, _SEARCH_SEEDS = (0, 1, 2), (3,)
_MEASURES = {"measure.drift": "false", "measure.pictures": "false", "measure.flops": "true"}
_VIT_B = {"model.weights": "timm/vit_base_patch16_224.augreg_in21k"}
# The heads of a sweep must read the same features, in batches of one size, to share one pass.
_SHARED_PASS = {
    "augment.eval_crop": "1",
    "augment.eval_stretch": "false",
    "data.workers": "0",
    "pixels.colour_profiles": "false",
    "pixels.background": "white",
}
_DINOV2_SMALL = _SHARED_PASS | {
    "model.weights": "facebook/dinov2-small",
    "model.mean": "",
    "model.std": "",
    "data.class_order": "",
    "augment.on_device": "false",
    "batch_size": "250",
    "micro_batches": "1",
    "data.cache_joined": "true",
}
# RanPAC's protocol: pixels in [0, 1], resized straight to 224.
_RANPAC_VIT_B = {
    **_DINOV2_SMALL,
    **_VIT_B,
    "model.mean": "0,0,0",
    "model.std": "1,1,1",
    "model.embedding": "class",
    "data.class_order": ",".join(map(str, SEED_1993_LABELS)),
    "data.cache_joined": "false",
}
# What each sweep's search chose. The configs keep their papers' values.
_ON_QUICK = {"seq_ft": 3.3e-5, "arcl": 3.3e-5, "fecam": 9, "anacp": 300}
_CHOSEN: Mapping[str, Mapping[str, float]] = {
    "league:quick": _ON_QUICK,
    "league:cpu": _ON_QUICK,
    "league_frozen": {"fecam": 3, "fecam_joined": 3, "anacp": 300, "anacp_joined": 100},
}


def _row(name: str, entrant: Entrant, variant: str, shared: Mapping[str, str]) -> Row:
    own = _VIT_B if entrant.config == "recommended" and not variant else {}
    return Row(name, entrant.config + variant, {**entrant.overrides, **own, **shared, **_MEASURES})


def _on(entrant: Entrant, embedding: str, note: str) -> Entrant:
    overrides = {**entrant.overrides, "model.embedding": embedding}
    return entrant._replace(title=f"{entrant.title}, {note}", overrides=overrides, published=None)


def _at(row: Row, search: Search, value: float) -> Row:
    return dataclasses.replace(row, overrides={**row.overrides, search.key: f"{value:g}"})


def _trials(row: Row, search: Search, variant: str) -> list[Row]:
    """Returns the row on the validation split at each of the three values, the middle first."""
    middle = search.small if variant else search.paper
    others = (float(f"{other:.2g}") for other in (middle / search.factor, middle * search.factor))
    row = dataclasses.replace(row, overrides={**row.overrides, "data.split": "validation"})
    return [
        dataclasses.replace(_at(row, search, value), name=f"{row.name}-{value:g}")
        for value in (middle, *others)
    ]


def _with_search(
    name: str,
    title: str,
    entrants: Mapping[str, Entrant],
    variant: str,
    shared: Mapping[str, str],
    seeds: tuple[int, ...] = _TEST_SEEDS,
) -> dict[str, Sweep]:
    rows, trials, chosen = [], [], _CHOSEN.get(f"{name}{variant}", {})
    for row_name, entrant in entrants.items():
        row, search = _row(row_name, entrant, variant, shared), entrant.search
        rows.append(_at(row, search, chosen[row_name]) if search and row_name in chosen else row)
        trials += _trials(row, search, variant) if search else []
    return {
        f"{name}{variant}": Sweep(title, rows, seeds),
        f"{name}_search{variant}": Sweep("Its search, on validation images", trials, _SEARCH_SEEDS),
    }


ENTRANTS = CLOSED_FORM | PRETRAINED | FROM_SCRATCH
# clvit's recipe appends the mean patch token to the class token, so rivals are run that way too.
ON_FEATURES = {
    **CLOSED_FORM,
    **{
        f"{name}_joined": _on(CLOSED_FORM[name], "joined", "with patch tokens")
        for name in ("fecam", "ranpac_frozen", "anacp")
    },
    "frozen_class": _on(CLOSED_FORM["frozen"], "class", "class token alone"),
    "probe": PROBE,
}
SWEEPS = {
    **_with_search("league", "Every method", ENTRANTS, "", {}),
    **_with_search("league", "Every method", ENTRANTS, ":cpu", {}),
    **_with_search("league", "Every method", ENTRANTS, ":quick", {}),
    **_with_search(
        "league_frozen", "Heads on a frozen DINOv2-S", ON_FEATURES, "", _DINOV2_SMALL, seeds=(0,)
    ),
    **_with_search(
        "league_vit_b", "Heads on a frozen ViT-B/16", CLOSED_FORM, "", _RANPAC_VIT_B, seeds=(0,)
    ),
}
