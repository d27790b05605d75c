"""The league's methods with their published figures, and the sweeps that run and tune them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from clvit.data.orders import SEED_1993_LABELS
from clvit.runs.sweeps.jobs import Row, Sweep


class Published(NamedTuple):
    """Accuracies on all of CIFAR-100 in 10 tasks.

    Their sources are:

    - SimpleCIL: Table 4 of the SEMA paper.
    - RanPAC: its authors' tables.
    - Seq-FT and ARCL: the ARCL paper.
    - L2P, DualPrompt, SLCA, E²-LoRA and joint training: Table 1 of the E²-LoRA paper.
    - InfLoRA and SD-LoRA: as LibContinual lists them.
    - CODA-Prompt: as tungts1101/spectral_merging lists it.
    - EWC and LwF: read off a plot of zhoudw-zdw/CIL_Survey.
    - iCaRL, WA, BiC, and DER without pruning: DyTox's erratum.
    - DyTox, with and without HC2D: Table 1 of the HC2D paper.
    """

    last: float
    average: float | None
    backbone: str
    note: str = ""


class Search(NamedTuple):
    """A search over three values of `key`, centred on `paper`, or on `small` for small variants."""

    paper: float
    small: float
    key: str = "train.learning_rate"
    factor: int = 3  # The ratio between consecutive values.


class LeagueMethod(NamedTuple):
    """One row of the league.

    Attributes:
        title: Its name in tables and figures.
        config: The shipped config that runs it.
        overrides: The config values that select this method.
        search: The hyperparameter search, or None if there is nothing to tune.
        published: Its paper's figures, or those of a later paper that ran it.
    """

    title: str
    config: str
    overrides: Mapping[str, str] = {}
    search: Search | None = None
    published: Published | None = None


def _in21k(last: float, average: float | None = None, note: str = "") -> Published:
    return Published(last, average, "ViT-B/16, ImageNet-21K", note)


def _in1k(last: float, average: float) -> Published:
    return Published(last, average, "ViT-B/16, ImageNet-21K and 1K")


def _resnet18(last: float, average: float | None = None) -> Published:
    return Published(last, average, "ResNet-18")


def _plotted(last: float, average: float) -> Published:
    return Published(last, average, "ResNet-32", "Read off a plot")


_FROZEN = {"method": "frozen"}
_VOTE = "Leak: a test batch votes for its prompts"

CLOSED_FORM = {
    "simplecil": LeagueMethod("SimpleCIL", "simplecil", published=_in21k(81.26, 87.13)),
    "fecam": LeagueMethod("FeCAM", "fecam", search=Search(3, 3, "fecam.shrinkage")),
    # RanPAC searches 17 ridge penalties by itself.
    "ranpac_frozen": LeagueMethod("RanPAC, not adapted", "ranpac", _FROZEN, published=_in21k(89.0)),
    "anacp": LeagueMethod("AnaCP", "anacp", search=Search(100, 100, "anacp.ridge")),
    "frozen": LeagueMethod("clvit, frozen", "recommended", _FROZEN),
    "cosine": LeagueMethod(
        "clvit, frozen, cosine head", "recommended", _FROZEN | {"head": "cosine"}
    ),
    "wide": LeagueMethod("clvit, frozen, wide head", "recommended", _FROZEN | {"head": "wide"}),
}
PRETRAINED = {
    "heads_only": LeagueMethod(
        "Task heads alone", "arcl_cifar", _FROZEN | {"head": "concatenated"}, Search(1e-4, 1e-4)
    ),
    "prompts_control": LeagueMethod(
        "Task heads alone, on the prompt methods' ViT", "l2p", _FROZEN, Search(0.015, 0.0056)
    ),
    "seq_ft": LeagueMethod(
        "Seq-FT", "arcl_cifar", {"method": "seq_ft"}, Search(1e-4, 1e-4), _in21k(52.85)
    ),
    "ranpac": LeagueMethod("RanPAC", "ranpac", {}, Search(0.01, 0.01), _in21k(92.2)),
    "l2p": LeagueMethod("L2P", "l2p", {}, Search(0.015, 0.0056), _in21k(82.76, 88.48, _VOTE)),
    "dualprompt": LeagueMethod(
        "DualPrompt", "dualprompt", {}, Search(0.0028125, 0.001875), _in21k(85.56, 90.33, _VOTE)
    ),
    "coda_prompt": LeagueMethod(
        "CODA-Prompt", "coda_prompt", {}, Search(1e-3, 1e-3), _in1k(87, 90.68)
    ),
    "inflora": LeagueMethod("InfLoRA", "inflora", {}, Search(5e-4, 5e-4), _in21k(86.51, 91.70)),
    "sd_lora": LeagueMethod("SD-LoRA", "sd_lora", {}, Search(8e-3, 8e-3), _in1k(88.01, 92.54)),
    "slca": LeagueMethod("SLCA", "slca", {}, Search(1e-4, 1e-6), _in21k(91.53, 94.09)),
    "e2_lora": LeagueMethod("E²-LoRA", "e2_lora", {}, Search(5e-4, 5e-4), _in21k(92.13, 95.01)),
    "arcl": LeagueMethod("ARCL", "arcl_cifar", {}, Search(1e-4, 1e-4), _in21k(90.87)),
    # Its rivals never see the old images again, so neither does it.
    "recommended": LeagueMethod(
        "clvit, recommended", "recommended", {"heads.embed_again": "false"}, Search(1e-5, 5e-5)
    ),
    # The controls use the recommended recipe's learning rate.
    "first_task": LeagueMethod(
        "First task, then frozen", "recommended", {"train.freeze_after": "1"}
    ),
    "joint": LeagueMethod(
        "Joint training", "recommended", {"method": "joint"}, published=_in21k(93.13)
    ),
}
# They all train by DyTox's recipe. A rival adds one term to the loss, whose weight is searched.
_LEARNING_RATE = Search(2.5e-4, 2e-3)
FROM_SCRATCH = {
    "finetune": LeagueMethod("Fine-tuning", "hc2d_cifar", {"method": "finetune"}, _LEARNING_RATE),
    "ewc": LeagueMethod("EWC", "ewc", {}, Search(1e3, 1e3, "ewc.weight", 10), _plotted(12, 30)),
    "lwf": LeagueMethod("LwF", "lwf", {}, Search(3, 3, "lwf.weight"), _plotted(23, 44)),
    "replay": LeagueMethod("Replay", "hc2d_cifar", {"method": "replay"}, _LEARNING_RATE),
    "icarl": LeagueMethod(
        "iCaRL", "icarl", {}, Search(1, 1, "icarl.weight"), _resnet18(50.74, 65.27)
    ),
    "wa": LeagueMethod("WA", "wa", {}, Search(1, 1, "wa.weight"), _resnet18(53.78, 69.46)),
    "bic": LeagueMethod("BiC", "bic", {}, Search(1, 1, "bic.weight"), _resnet18(53.54, 68.80)),
    "der": LeagueMethod("DER", "der", {}, Search(1, 1, "der.weight"), _resnet18(65.22, 75.36)),
    "derpp": LeagueMethod("DER++", "derpp", {}, Search(0.1, 0.1, "derpp.alpha")),
    "er_ace": LeagueMethod("ER-ACE", "er_ace", {}, _LEARNING_RATE),
    "dytox": LeagueMethod(
        "DyTox",
        "hc2d_cifar",
        {"method": "dytox"},
        _LEARNING_RATE,
        Published(57.76, 71.50, "ConViT"),
    ),
    "dytox_hc2d": LeagueMethod(
        "DyTox with HC2D", "hc2d_cifar", {}, _LEARNING_RATE, Published(60.38, 71.92, "ConViT")
    ),
}
# A linear layer that is trained on all classes at once, on the unaugmented images' features.
PROBE = LeagueMethod(
    "Joint linear probe",
    "simplecil",
    {
        "head": "concatenated",
        "data.num_tasks": "1",
        "frozen.views": "1",
        "augment.crop": "padded",
        "augment.padding": "0",
        "augment.flip": "false",
        "augment.policy": "none",
        "train.epochs": "20",
        "train.schedule": "cosine",
        "train.temperature": "1",
        "train.head_rate_factor": "1",
        "train.weight_decay": "1e-3",
        "train.learning_rate": "3e-4",
    },
    Search(3e-4, 3e-4),
)


_TEST_SEEDS, _SEARCH_SEEDS = (0, 1, 2), (3,)
_MEASURES = {"measure.drift": "false", "measure.pictures": "false", "measure.flops": "true"}
_VIT_B = {"model.weights": "timm/vit_base_patch16_224.augreg_in21k"}
# By config. The rivals' own variants start their linear heads at zero too.
_AT_PAPER_SCALE, _WHEN_SMALL = {"recommended": _VIT_B}, {"arcl_cifar": {"train.head_start": "zero"}}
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
# What each sweep's search chose, if not the config's own value, which stays its paper's.
_ON_QUICK = {
    "fecam": 9,
    "anacp": 300,
    "heads_only": 3e-4,
    "prompts_control": 0.0019,
    "ranpac": 0.03,
    "l2p": 0.017,
    "dualprompt": 0.0056,
    "coda_prompt": 0.003,
    "inflora": 1.7e-4,
    "e2_lora": 1.7e-4,
    "arcl": 3.3e-5,
    "finetune": 6.7e-4,
    "ewc": 1e4,
    "lwf": 9,
    "icarl": 3,
    "er_ace": 6.7e-4,
}
_CHOSEN: Mapping[str, Mapping[str, float]] = {
    "league:quick": _ON_QUICK,
    "league:cpu": _ON_QUICK,
    "league_frozen": {"fecam": 3, "fecam_joined": 3, "anacp": 300},
    "league_vit_b": {"fecam": 9},
}


def _row(name: str, method: LeagueMethod, variant: str, shared: Mapping[str, str]) -> Row:
    own = (_WHEN_SMALL if variant else _AT_PAPER_SCALE).get(method.config, {})
    return Row(name, method.config + variant, {**method.overrides, **own, **shared, **_MEASURES})


def _on(method: LeagueMethod, embedding: str, note: str) -> LeagueMethod:
    overrides = {**method.overrides, "model.embedding": embedding}
    return method._replace(title=f"{method.title}, {note}", overrides=overrides, published=None)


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
    methods: Mapping[str, LeagueMethod],
    variant: str,
    shared: Mapping[str, str],
    seeds: tuple[int, ...] = _TEST_SEEDS,
) -> dict[str, Sweep]:
    rows, trials, chosen = [], [], _CHOSEN.get(f"{name}{variant}", {})
    for row_name, method in methods.items():
        row, search = _row(row_name, method, variant, shared), method.search
        rows.append(_at(row, search, chosen[row_name]) if search and row_name in chosen else row)
        trials += _trials(row, search, variant) if search else []
    return {
        f"{name}{variant}": Sweep(title, rows, seeds),
        f"{name}_search{variant}": Sweep("Its search, on validation images", trials, _SEARCH_SEEDS),
    }


def _league(methods: Mapping[str, LeagueMethod], variant: str) -> dict[str, Sweep]:
    """Returns the league, its search, and each trained rival's recipe on a frozen backbone."""
    sweeps = _with_search("league", "Every method", methods, variant, {})
    controls = [
        dataclasses.replace(row, overrides={**row.overrides, **_FROZEN})
        for row in sweeps[f"league{variant}"].rows
        if row.name in _CONTROLLED
    ]
    title = "Each rival's head alone, on a frozen backbone"
    return sweeps | {f"league_controls{variant}": Sweep(title, controls, _TEST_SEEDS)}


_CONTROLLED = ("l2p", "dualprompt", "coda_prompt", "inflora", "sd_lora", "slca", "e2_lora", "arcl")
LEAGUE_METHODS = CLOSED_FORM | PRETRAINED | FROM_SCRATCH
# clvit's recipe appends the mean patch token to the class token, so rivals are run that way too.
ON_FEATURES = {
    **CLOSED_FORM,
    **{
        f"{name}_joined": _on(CLOSED_FORM[name], "joined", "with patch tokens")
        for name in ("fecam", "ranpac_frozen", "anacp")
    },
    "cosine_class": _on(CLOSED_FORM["cosine"], "class", "class token alone"),
    "probe": PROBE,
}
# At this size WA's weight norms hardly move, and DER's backbones are too small to add anything.
_QUICK = {name: method for name, method in LEAGUE_METHODS.items() if name not in ("wa", "der")}
SWEEPS = {
    **_league(LEAGUE_METHODS, ""),
    **_league(LEAGUE_METHODS, ":cpu"),
    **_league(_QUICK, ":quick"),
    **_with_search(
        "league_frozen", "Heads on a frozen DINOv2-S", ON_FEATURES, "", _DINOV2_SMALL, seeds=(0,)
    ),
    **_with_search(
        "league_vit_b", "Heads on a frozen ViT-B/16", CLOSED_FORM, "", _RANPAC_VIT_B, seeds=(0,)
    ),
}
