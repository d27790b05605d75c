"""A protocol's tables: scores over seeds, paired differences, and the runs behind them."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from scipy import stats

from clvit.runs.reports import published
from clvit.runs.reports.formats import Cell, Number, Table, mark_best, mean
from clvit.runs.reports.runs import Protocol, Run, Variant

_COMPARED = {"average_accuracy": "Average", "last_accuracy": "Last", "forgetting": "Forgetting"}
_BEST = {"Forgetting": min} | dict.fromkeys(
    ["Average", "Last", "Backward transfer", "Average top-5", "Last top-5", "Last, task known"], max
)
_TOP5 = {"average_top5_accuracy": "Average top-5", "last_top5_accuracy": "Last top-5"}


def tables(protocol: Protocol, baseline: Variant | None) -> list[Table]:
    """Returns the tables that have rows. Without a `baseline`, all pairs are compared."""
    variants = protocol.variants
    pairs = list(itertools.combinations(variants, 2))
    if baseline:
        pairs = [(baseline, other) for other in variants if other is not baseline]
    made = [_scores(variants), _heads(variants), _differences(pairs)]
    made += [_hc2d_gradients(variants), _hc2d_phases(variants), _runs(variants)]
    return [table for table in made if table.rows]


def brief(protocol: Protocol) -> Table:
    """Returns the scores table, cut down to fit a terminal."""
    columns = ("Method", "Seeds", *_COMPARED.values(), "Stored images")
    rows = [{key: row.get(key) for key in columns} for row in _scores(protocol.variants).rows]
    return Table("scores", protocol.title, rows)


def paired(before: Variant, after: Variant) -> list[tuple[Run, Run]]:
    """Returns the runs of the two that share a seed and a class order."""
    by_trial = {run.trial: run for run in before.runs}
    return [(by_trial[run.trial], run) for run in after.runs if run.trial in by_trial]


def interval(differences: Sequence[float]) -> tuple[float, float] | None:
    """Returns Student's 95% interval for the mean, which takes two values or more."""
    if (count := len(differences)) < 2:
        return None
    margin = float(stats.t.ppf(0.975, count - 1)) * statistics.stdev(differences) / math.sqrt(count)
    return statistics.fmean(differences) - margin, statistics.fmean(differences) + margin


def _scores(variants: Sequence[Variant]) -> Table:
    # Among a few classes, five guesses are nearly always right.
    top5 = _TOP5 if len(variants[0].runs[0].classes) >= 50 else {}
    scores = _COMPARED | {"backward_transfer": "Backward transfer"} | top5
    rows: list[dict[str, Cell]] = []
    ranked = []  # Joint training and published figures do not compete for the bold type.
    caption = "Accuracies in percent, as mean ± standard deviation over seeds."
    for variant in variants:
        first = variant.runs[0]
        drifts = variant.values("attention_drift")
        task_known: list[Any] = [run.results.get("task_incremental") for run in variant.runs]
        stored = variant.values("stored_images")
        rows.append(
            {
                "Method": variant.label,
                "Seeds": Number(len(variant.runs), style="d"),
                **{heading: mean(variant.values(key)) for key, heading in scores.items()},
                "Last, task known": mean([own["last_accuracy"] for own in task_known])
                if all(task_known)
                else None,
                "Attention drift": mean([own[-1] for own in drifts]) if all(drifts) else None,
                "Parameters": Number(first.results["parameters"], style=",d"),
                "Stored images": "unknown"
                if None in stored
                else Number(statistics.fmean(stored), style=",.0f"),
                "Minutes": mean([seconds / 60 for seconds in variant.values("seconds")]),
            }
        )
        if len(first.results["tasks"]) > 1:
            ranked.append(rows[-1])
        if figures := published.figures_for(first):
            cells = {_COMPARED[key]: Number(value, style=".2f") for key, value in figures.items()}
            rows.append({"Method": f"{variant.label} (published)", **cells})
    mark_best(ranked, _BEST)
    if len(ranked) > 1:
        caption += " The best means are bold."
    if len(rows) > len(variants):
        caption += " Rows marked as published are the paper's, and were not run here."
    return Table("scores", caption, rows)


def _heads(variants: Sequence[Variant]) -> Table:
    rows: list[dict[str, Cell]] = []
    for variant in variants:
        by_run = [
            {run.results["head"]: run.results} | run.results["other_heads"] for run in variant.runs
        ]
        heads = [head for head in by_run[0] if all(head in scored for scored in by_run)]
        if len(heads) > 1:
            cells = {head: mean([own[head]["last_accuracy"] for own in by_run]) for head in heads}
            rows.append({"Method": variant.label, **cells})
    return Table("heads", "Last accuracy under each test-time head.", rows)


def _differences(comparisons: Sequence[tuple[Variant, Variant]]) -> Table:
    rows: list[dict[str, Cell]] = []
    for before, after in comparisons:
        if not (pairs := paired(before, after)):
            continue
        row: dict[str, Cell] = {"Method": after.label, "Against": before.label}
        row["Pairs"] = Number(len(pairs), style="d")
        for key, heading in _COMPARED.items():
            differences = [ours.results[key] - theirs.results[key] for theirs, ours in pairs]
            row[heading] = Number(statistics.fmean(differences), style="+.2f")
            ends = [Number(end, style="+.2f") for end in interval(differences) or ()]
            row[f"{heading}, from"], row[f"{heading}, to"] = ends or (None, None)
        rows.append(row)
    caption = (
        "Differences in points between runs of the same seed and class order, with Student's 95% "
        "interval. One pair gives no interval, and an interval that holds 0 shows no difference."
    )
    return Table("differences", caption, rows)


def _runs(variants: Sequence[Variant]) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "Run": run.name,
            "Method": variant.label,
            "Seed": Number(run.config["seed"], style="d"),
            **{heading: Number(run.results[key]) for key, heading in _COMPARED.items()},
            "Devices": run.results["devices"],
            "Code": run.results["code_sha256"][:8],
        }
        for variant in variants
        for run in variant.runs
    ]
    return Table("runs", "Each run, and the digest of the code that finished it.", rows)


_TERMS = {
    "Phase I": ("separate", ("classification", "introspection")),
    "Phase II": ("consolidate", ("classification", "positive", "asymmetric")),
}
_NETWORKS = {
    "start": "Before the phases",
    "hippocampal": "After Phase I",
    "consolidated": "After Phase II",
}
_FIGURES = {"core_mass": "Core mass", "divergence": "Divergence", "shortfall": "Shortfall"}


def _hc2d_gradients(variants: Sequence[Variant]) -> Table:
    """Returns the size of each term's gradient, which shows a weight too small to matter."""
    rows: list[dict[str, Cell]] = []
    for label, diagnosed in _diagnosed(variants):
        rows.append({"Method": label})
        for heading, (phase, terms) in _TERMS.items():
            logged = [own["phase_means"][phase] for own in diagnosed if phase in own["phase_means"]]
            for term in terms if logged else ():  # A phase of no epochs logs nothing.
                norms = [means[f"{term}_grad_norm"] for means in logged]
                rows[-1][f"{heading}, {term}"] = mean(norms, ".3g")
    caption = "The norm of each weighted term's gradient, averaged over a phase's steps."
    return Table("gradients", caption, rows)


def _hc2d_phases(variants: Sequence[Variant]) -> Table:
    """Returns the table that compares each network's attention with the two teachers'."""
    rows: list[dict[str, Cell]] = []
    for label, diagnosed in _diagnosed(variants):
        for network, moment in _NETWORKS.items():
            rows.append({"Method": label, "Network": moment})
            for figure, heading in _FIGURES.items():
                if (key := f"{network}_{figure}") in diagnosed[0]["diagnosis"]:
                    by_run = [statistics.fmean(own["diagnosis"][key]) for own in diagnosed]
                    rows[-1][heading] = mean(by_run, ".3f")
    caption = (
        "Attention on held-out images, averaged over tasks: its share on the snapshot's core, its "
        "KL divergence from the snapshot's, and what it lacks on the hippocampal teacher's anchor."
    )
    return Table("phases", caption, rows)


def _diagnosed(variants: Sequence[Variant]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for variant in variants:
        if results := [run.results for run in variant.runs if run.results.get("diagnosis")]:
            yield variant.label, results
