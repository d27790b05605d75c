"""All named sweeps. Most also exist as NAME:cpu, and the papers' and the league's as NAME:quick.

It also defines those that measure the recommended recipe.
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


SWEEPS = {**papers.SWEEPS, **_recommended(""), **_recommended(":cpu"), **league.SWEEPS}
