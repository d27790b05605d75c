"""Prints each method's published figure beside ours: python -m benchmarks.trust [FOLDER]

FOLDER is that of `clvit sweep league`, by default results/league. A method that has no run there
shows its small run from results/.
"""

import math
import statistics
import sys
from pathlib import Path
from typing import Any

from clvit.config import loading
from clvit.runs.sweeps.league import LEAGUE_METHODS, Published
from clvit.storage import files

_RESULTS = Path(__file__).parents[1] / "results"
_SMALL = {"league_frozen": "all images, DINOv2-S", "league_quick": "`:quick`"}
_IN_RANPACS_PROTOCOL = ("ranpac_frozen",)  # SimpleCIL's own figure has another preprocessing.
_TEST_IMAGES = 10_000


def _runs(folder: Path, name: str) -> list[dict[str, Any]]:
    paths = *folder.glob(f"{name}-seed*.json"), *folder.glob(f"{name}/seed*/results.json")
    return [*map(files.read_json, paths)]


def _last(runs: list[dict[str, Any]]) -> float:
    return statistics.fmean(run["last_accuracy"] for run in runs)


def _verdict(ours: float, published: float) -> str:
    """A figure matches if it lies within the published one's 95% binomial interval."""
    margin = 1.96 * math.sqrt(published * (100 - published) / _TEST_IMAGES)
    return "matched" if abs(ours - published) <= margin else "differs"


def _ours(name: str, published: Published | None, league: Path) -> tuple[str, str]:
    on_vit_b = _runs(_RESULTS / "league_vit_b", name) if name in _IN_RANPACS_PROTOCOL else []
    if published and (runs := _runs(league, name) or on_vit_b):
        return f"{_last(runs):.1f}", _verdict(_last(runs), published.last)
    for folder, scale in _SMALL.items():
        if runs := _runs(_RESULTS / folder, name):
            return f"{_last(runs):.1f} ({scale})", "checked at small scale"
    return "", "not run"


def table(league: Path = _RESULTS / "league") -> str:
    """Returns the Markdown table of every method that has a paper."""
    lines = [
        "| Method | Published last | Average | Its backbone | Our last | Status |",
        "|---|---:|---:|---|---|---|",
    ]
    for name, method in LEAGUE_METHODS.items():
        if (published := method.published) or loading.is_rival(name):
            theirs = [str(value or "") for value in published[:3]] if published else [""] * 3
            cells = method.title, *theirs, *_ours(name, published, league)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(*map(Path, sys.argv[1:])))
