"""The named sweeps that compare readings of HC2D, on `hc2d_cifar:quick`."""

from clvit.runs.sweeps.jobs import Row, Sweep
from clvit.runs.sweeps.papers import SWEEPS as PAPERS

_CONFIG = "hc2d_cifar:quick"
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


def _after(rate: str, views: str = "1") -> dict[str, str]:
    phases = {
        f"hc2d.{phase}.{key}": value
        for phase in ("separate", "consolidate")
        for key, value in (("epochs", "6"), ("learning_rate", rate))
    }
    return phases | {"hc2d.placement": "after", "hc2d.views": views}


def _search() -> list[Row]:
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
    for name, reading, settings in (
        ("during", {}, [*alike, (0.1, 0.1, 0), (0.1, 0, 0.1)]),
        ("after-whole_loss", _after("2e-3"), [*alike[:2], (0, 0, 0)]),
        ("after-gentle", _after("2e-4", views="4"), [alike[0], (0, 0, 0)]),
    ):
        for values in settings:
            rows["-".join([name, *map(str, values)])] = reading | _lambdas(*values)
    return [Row(name, _CONFIG, _VALIDATION | overrides) for name, overrides in rows.items()]


def _as_phases_of_their_own() -> list[Row]:
    """Returns the paper's comparisons with both phases after the base learner's training."""
    reading = _after("2e-3") | _lambdas(40, 3, 4)
    reading |= {"hc2d.base_loss": "classification", "hc2d.lambda_unit": "absolute"}
    names = (f"hc2d_{name}:quick" for name in ("control", "table2", "figure2", "table1"))
    rows = {row.name: row for name in names for row in PAPERS[name].rows}
    return [
        Row(row.name, _CONFIG, reading | dict(row.overrides))
        if "hc2d" in row.overrides["method"]
        else row
        for row in rows.values()
    ]


SWEEPS = {
    "hc2d_search": Sweep("HC2D's readings and weights, on the validation split", _search(), (3, 4)),
    "hc2d_after": Sweep(
        "HC2D's claims under hc2d.placement=after", _as_phases_of_their_own(), (0, 1, 2)
    ),
}
