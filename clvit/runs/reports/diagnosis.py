"""Tables of what HC2D's phases did, from the runs that had `hc2d.diagnose` on."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from clvit.runs.reports.formats import Cell, Table, mean
from clvit.runs.reports.runs import Variant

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


def gradients(variants: Sequence[Variant]) -> Table:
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


def phases(variants: Sequence[Variant]) -> Table:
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
