"""All named sweeps. Most also exist as NAME:cpu, and the papers' and the league's as NAME:quick.

It also defines those that measure the recommended recipe, and that compare variants of HC2D.
"""

from clvit.runs.sweeps import league, papers
from clvit.runs.sweeps.jobs import Row, Sweep

_FROZEN = {"method": "frozen"}
_ABLATIONS = {
    "no_average": {"average.floor": "1"},
    "no_carry": {"heads.carry": "false"},
    "no_head_start": {"train.head_start": "random", "train.head_rate_factor": "200"},
    "masks": {"method": "arcl"},
    "joint": {"method": "joint"},
}


def _recommended(variant: str) -> dict[str, Sweep]:
    """Returns the sweeps that measure the recommended recipe, for one variant of its config."""

    def rows(overrides: dict[str, dict[str, str]]) -> list[Row]:
        return [Row(name, f"recommended{variant}", own) for name, own in overrides.items()]

    both = rows({"recommended": {"other_heads": "concatenated,class_mean"}, "frozen": _FROZEN})
    parts = [*both, *rows(_ABLATIONS), Row("arcl", f"arcl_cifar{variant}", {})]
    return {
        f"recommended{variant}": Sweep(
            "The recommended recipe and the frozen backbone", both, (2025, 2026, 2027)
        ),
        f"recommended_parts{variant}": Sweep("Ablations of the recommended recipe", parts, (2025,)),
    }


_HC2D_CONFIG = "hc2d_cifar:quick"
# Half the classes, so that a run takes two minutes, and 150 validation images of each.
_VALIDATION = {
    "data.split": "validation",
    "data.validation_fraction": "0.3",
    "data.largest_classes": "50",
    "data.num_tasks": "5",
    "memory.size": "300",
}


def _lambdas(*values: float) -> dict[str, str]:
    keys = ("hc2d.lambda_ind", "hc2d.lambda_pos", "hc2d.lambda_neg")
    return dict(zip(keys, map(str, values), strict=True))


def _after(learning_rate: str, views: str = "1") -> dict[str, str]:
    phases = {
        f"hc2d.{phase}.{key}": value
        for phase in ("separate", "consolidate")
        for key, value in (("epochs", "6"), ("learning_rate", learning_rate))
    }
    return phases | {"hc2d.placement": "after", "hc2d.views": views}


def _hc2d_search() -> list[Row]:
    dytox, patch4 = {"method": "dytox"}, {"model.patch_size": "4"}
    strong_push = _lambdas(1, 0.03, 0.03) | {"hc2d.alpha": "0.1"}
    rows = {
        "dytox": dytox,
        "dytox-balance20": dytox | {"balance.epochs": "20"},
        "dytox-epochs18": dytox | {"train.epochs": "18"},
        "dytox-by_class": dytox | {"balance.order": "by_class"},
        "dytox-patch4": dytox | patch4,
        "during-alpha-1-0.03-0.03": strong_push,
        "during-patch4-alpha-1-0.03-0.03": strong_push | patch4,
    }
    alike = [(value,) * 3 for value in (1, 0.1, 0.03, 0.01)]
    for name, placement, settings in (
        ("during", {}, [*alike, (0.1, 0.1, 0), (0.1, 0, 0.1)]),
        ("after-whole_loss", _after("2e-3"), [*alike[:2], (0, 0, 0)]),
        ("after-gentle", _after("2e-4", views="4"), [alike[0], (0, 0, 0)]),
    ):
        for values in settings:
            rows["-".join([name, *map(str, values)])] = placement | _lambdas(*values)
    return [Row(name, _HC2D_CONFIG, _VALIDATION | overrides) for name, overrides in rows.items()]


def _hc2d_after() -> list[Row]:
    """Returns the paper's comparisons with both phases after the base learner's training."""
    placement = _after("2e-3") | _lambdas(40, 3, 4)
    placement |= {"hc2d.base_loss": "classification", "hc2d.lambda_unit": "absolute"}
    names = (f"hc2d_{name}:quick" for name in ("control", "table2", "figure2", "table1"))
    rows = {row.name: row for name in names for row in papers.SWEEPS[name].rows}
    return [
        Row(row.name, _HC2D_CONFIG, placement | dict(row.overrides))
        if "hc2d" in row.overrides["method"]
        else row
        for row in rows.values()
    ]


SWEEPS = {
    **papers.SWEEPS,
    "hc2d_search": Sweep(
        "HC2D's variants and weights, on the validation split", _hc2d_search(), (3, 4)
    ),
    "hc2d_after": Sweep("HC2D's claims under hc2d.placement=after", _hc2d_after(), (0, 1, 2)),
    **_recommended(""),
    **_recommended(":cpu"),
    **league.SWEEPS,
}
