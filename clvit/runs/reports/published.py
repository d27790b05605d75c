"""Finds the published figures for a run, if it follows a paper's protocol and recipe."""

import functools
from collections.abc import Mapping
from typing import Any

from clvit.config import loading
from clvit.runs.reports.runs import Run
from clvit.runs.sweeps.papers import SWEEPS

# A path says nothing about the data, so a set is known by its classes and its splits' sizes.
_SIZES = {
    "cifar": (100, 50_000, 10_000),
    "imagenet_r": (200, 24_000, 6_000),
    "domainnet": (200, 47_532, 20_450),
}
# Keys that need not match, because a paper averages over them or does not state them.
_FREE = (
    "recipe",
    "measure.",
    "seed",
    "precision",
    "other_heads",
    "heads.refine_group",  # No paper has more classes than the shipped value.
    "data.source",
    "hc2d.diagnose",
    "hc2d.placement",
    "hc2d.base_loss",
    "hc2d.lambda_unit",
    "hc2d.separate.",
    "hc2d.consolidate.",
)
# For these keys it matters only whether they are set, and not to which value.
_SWITCHES = ("data.train_list", "data.test_list", "hc2d.lambda_")


def figures_for(run: Run) -> Mapping[str, float]:
    """Returns the paper's figures by their key in `results.json`, or none."""
    results = run.results
    counts = sum(results["train_counts"]), sum(results["test_counts"])
    ours = (sum(map(len, results["tasks"])), *counts), _recipe(run.config)
    if ours[0] not in _SIZES.values():
        return {}
    return next((figures for protocol, figures in _published() if protocol == ours), {})


def _recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: bool(value) if key.startswith(_SWITCHES) else value
        for key, value in config.items()
        if not key.startswith((*_FREE, *loading.OPERATIONAL))
    }


@functools.cache
def _published() -> list[tuple[Any, Mapping[str, float]]]:
    entries = []
    for row in (row for sweep in SWEEPS.values() for row in sweep.rows if row.published):
        config = loading.flatten(loading.as_json(loading.load(row.config, row.overrides).config))
        entries.append(((_SIZES[row.config.partition("_")[2]], _recipe(config)), row.published))
    return entries
