"""The league: methods by their plain names, ranked, with their costs and the published figures."""

import collections
import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clvit.config import loading
from clvit.runs.reports.formats import Cell, Number, Table, mark_best
from clvit.runs.reports.runs import Protocol, Variant
from clvit.runs.reports.tables import interval
from clvit.runs.sweeps.league import LEAGUE_METHODS, ON_FEATURES, LeagueMethod

# These config keys and the recipe identify a run's method.
_IDENTITY = ("method", "learner", "head", "train.freeze_after", "model.embedding")
_BRIEF = ("Method", "Seeds", "Last", "± seeds", "Average", "Stored MB", "TFLOP", "Minutes")
_CAPTION = (
    "Accuracy in percent, after the last task and averaged over the tasks. The ± columns are half "
    "of the last accuracy's 95% interval: Student's over the seeds, and the binomial one over the "
    "test images."
)
_COLUMN_NOTES = {
    "TFLOP": "TFLOP counts the gradient steps' products.",
    "Published last": "Published figures are for 10 tasks, on the backbone that is named.",
}
_CIFAR_TRAINING_IMAGES = 50_000


@dataclasses.dataclass(frozen=True)
class Entry:
    """A variant of the runs, its title, and the league method that it matches, if any."""

    title: str
    variant: Variant
    method: LeagueMethod | None

    def mean(self, key: str) -> float | None:
        """Returns the mean of a result over the seeds, unless a run lacks it."""
        values: list[Any] = [run.results.get(key) for run in self.variant.runs]
        return None if None in values else statistics.fmean(values)

    @property
    def last(self) -> float:
        """The mean last accuracy."""
        return statistics.fmean(self.variant.values("last_accuracy"))

    @property
    def seed_margin(self) -> float | None:
        """Half the width of the last accuracy's 95% interval over the seeds."""
        ends = interval(self.variant.values("last_accuracy"))
        return (ends[1] - ends[0]) / 2 if ends else None


@dataclasses.dataclass(frozen=True)
class Division:
    """The entries on the same images and backbone, the best first."""

    title: str
    entries: list[Entry]


def is_wanted(protocols: Sequence[Protocol]) -> bool:
    """Whether the runs include a published rival method and at least one other variant."""
    variants = [variant for protocol in protocols for variant in protocol.variants]
    recipes = {variant.runs[0].config["recipe"].partition(":")[0] for variant in variants}
    return len(variants) > 1 and any(map(loading.is_rival, recipes))


def plainly_named(protocol: Protocol) -> Protocol:
    """Labels the variants by method name. Rivals differ in too many keys to be labelled by key."""
    entries = _entries(protocol.variants)
    return Protocol(protocol.title, [Variant(one.title, one.variant.runs) for one in entries])


def divisions(protocols: Sequence[Protocol]) -> list[Division]:
    """Groups and ranks the runs on test images. Joint training is added to each matching group."""
    by_data_and_model = collections.defaultdict(list)
    for protocol in protocols:
        if (run := protocol.variants[0].runs[0]).config["data.split"] == "test":
            model = [run.config[f"model.{key}"] for key in ("image_size", "width", "depth", "stem")]
            digests = [run.results[key] for key in ("data_sha256", "weights_sha256")]
            by_data_and_model[json.dumps([model, digests])].append(protocol)
    made = []
    for same in by_data_and_model.values():
        by_tasks = collections.defaultdict(list)
        for protocol in same:
            by_tasks[_task_sizes(protocol)].append(protocol)
        joint = [one for sizes, own in by_tasks.items() if len(sizes) == 1 for one in own]
        for members in [own + joint for sizes, own in by_tasks.items() if len(sizes) > 1] or [
            joint
        ]:
            entries = _entries([variant for one in members for variant in one.variants])
            made.append(Division(members[0].title, sorted(entries, key=lambda one: -one.last)))
    return made


def table(ranked: Sequence[Division]) -> Table:
    """Returns one table. If there are several divisions, it numbers them."""
    rows = [
        {"Protocol": str(number) if len(ranked) > 1 else None} | row
        for number, division in enumerate(ranked, start=1)
        for row in _rows(division)
    ]
    titles = [f"{division.title}." for division in ranked]
    if len(ranked) > 1:
        titles = [f"Protocol {number}, {title}" for number, title in enumerate(titles, start=1)]
    notes = (note for column, note in _COLUMN_NOTES.items() if any(row[column] for row in rows))
    return Table("league", " ".join([*titles, _CAPTION, *notes]), rows)


def briefs(protocols: Sequence[Protocol]) -> list[Table]:
    """Returns each division's table, and the search's, cut down to fit a terminal."""
    made = [
        Table(
            "league",
            one.title,
            [{key: row[key] for key in _BRIEF} for row in _rows(one)],
        )
        for one in divisions(protocols)
    ]
    return [table for table in (*made, search_table(protocols)) if table.rows]


def search_table(protocols: Sequence[Protocol]) -> Table:
    """Returns each method's last accuracy on validation images, at each value that was tried."""
    rows: list[dict[str, Cell]] = []
    for protocol in protocols:
        trials = collections.defaultdict(list)
        for variant in protocol.variants:
            config, method = variant.runs[0].config, _method_of(variant)
            if config["data.split"] == "validation" and method and (search := method.search):
                score = statistics.fmean(variant.values("last_accuracy"))
                trials[method.title, search.key].append((config[search.key], score))
        for (title, key), scores in trials.items():
            values, accuracies = zip(*sorted(scores), strict=True)
            rows.append(
                {
                    "Method": title,
                    "Key": key,
                    "Values": ", ".join(f"{value:g}" for value in values),
                    "Last accuracy": ", ".join(f"{accuracy:.1f}" for accuracy in accuracies),
                    "Best": Number(values[accuracies.index(max(accuracies))], style="g"),
                }
            )
    return Table("search", "The search, on validation images. A tie goes to the least value.", rows)


def _task_sizes(protocol: Protocol) -> tuple[int, ...]:
    """Returns the longest variant's task sizes, because joint training has only one task."""
    lists = (variant.runs[0].results["tasks"] for variant in protocol.variants)
    return tuple(map(len, max(lists, key=len)))


def _entries(variants: Sequence[Variant]) -> list[Entry]:
    methods = [*map(_method_of, variants)]
    entries = []
    for variant, method in zip(variants, methods, strict=True):
        twins = [one for one, own in zip(variants, methods, strict=True) if own == method]
        title = _title(method, variant, twins) if method else variant.label
        entries.append(Entry(title, variant, method))
    return entries


def _title(method: LeagueMethod, variant: Variant, twins: Sequence[Variant]) -> str:
    """Returns a title that tells a method's variants apart, by the searched key if possible."""
    if len(twins) == 1:
        return method.title
    key = method.search.key if method.search else None
    if key and len({one.runs[0].config[key] for one in twins}) == len(twins):
        return f"{method.title} ({key}={variant.runs[0].config[key]:g})"
    return f"{method.title} ({variant.label})"


def _method_of(variant: Variant) -> LeagueMethod | None:
    config = variant.runs[0].config
    if config["display_name"]:  # Its author has said what it is.
        return None
    recipe, _, size = config["recipe"].partition(":")
    for name, method in (LEAGUE_METHODS | ON_FEATURES).items():
        if method.config == recipe and _identity(config) == _identity_of(name, size):
            return method
    return None


def _identity(values: Mapping[str, Any]) -> list[Any]:
    return [values[key] for key in _IDENTITY]


@functools.cache
def _identity_of(name: str, size: str) -> list[Any]:
    method = (LEAGUE_METHODS | ON_FEATURES)[name]
    config = loading.load(f"{method.config}:{size}", method.overrides).config
    return _identity(loading.values_of(config))


def _rows(division: Division) -> list[dict[str, Cell]]:
    rows = [*map(_row, division.entries)]
    # Joint training has no average, and does not compete for the bold type.
    mark_best([row for row in rows if row["Average"]], {"Last": max, "Average": max})
    return rows


def _row(entry: Entry) -> dict[str, Cell]:
    def number(value: float | None, unit: float = 1, style: str = ".1f") -> Cell:
        return None if value is None else Number(value / unit, style=style)

    first = entry.variant.runs[0]
    images = sum(first.results["test_counts"])
    is_cifar = Path(first.config["data.source"]).name.lower().startswith(("cifar100", "cifar-100"))
    is_comparable = is_cifar and sum(first.results["train_counts"]) == _CIFAR_TRAINING_IMAGES
    published = entry.method.published if entry.method and is_comparable else None
    is_sequential = len(first.results["tasks"]) > 1
    return {
        "Method": entry.title,
        "Seeds": Number(len(entry.variant.runs), style="d"),
        "Last": Number(entry.last),
        "± seeds": number(entry.seed_margin),
        "± images": Number(1.96 * math.sqrt(entry.last * (100 - entry.last) / images)),
        "Average": number(entry.mean("average_accuracy") if is_sequential else None),
        "Stored MB": number(entry.mean("stored_bytes"), 1e6, ",.1f"),
        "TFLOP": number(entry.mean("training_flops"), 1e12, ",.1f"),
        "Minutes": number(entry.mean("seconds"), 60),
        "Published last": number(published.last if published else None, style="g"),
        "Published average": number(published.average if published else None, style="g"),
        "Published on": published.backbone if published else None,
        "Note": published.note or None if published else None,
    }
