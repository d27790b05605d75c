"""Finds finished runs, and groups them into what may be averaged and what may be compared."""

import collections
import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from clvit.config import unused_keys
from clvit.config.loading import OPERATIONAL, flatten, recipe_values
from clvit.data.sources import scans
from clvit.errors import UserError
from clvit.learners.methods import METHODS
from clvit.storage import files, migrations, provenance, store, workdir

log = logging.getLogger(__name__)

_REQUIRED = {"config", "accuracy_matrix", "data_sha256"}
_TASK_KEYS = (
    "data.num_tasks",
    "data.first_task_size",
    "data.task_sizes",
    "data.split",
    "data.increment",
    "data.shots",
)
# A run of one of these goes by its name. The other shipped configs name benchmarks, not recipes.
_NAMED_RECIPES = ("recommended",)


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run: the name that it goes by, its results file, and that file's content."""

    name: str
    path: Path
    results: dict[str, Any]

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """Its config's values, by dotted key."""
        return flatten(migrations.results_config(self.results["config"]))

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The values that shaped it, beside its protocol. Another method's keys did not."""
        ignored = ("data.", "model.", "measure.", "seed", "other_heads", "hc2d.diagnose")
        idle = {"recipe", *OPERATIONAL, *unused_keys.find(self.config)}
        keys = (key for key in self.config if key not in idle and not key.startswith(ignored))
        return {key: self.config[key] for key in keys} | {"precision": self.results["precision"]}

    @property
    def trial(self) -> str:
        """What two runs share if they make a pair: the seed and the order of the classes."""
        return json.dumps([self.config["seed"], *self.classes, *self.results.get("domains", ())])

    @property
    def classes(self) -> list[str]:
        """The classes' names, in the order of learning. Domains share theirs."""
        return [*dict.fromkeys(itertools.chain(*self.results["tasks"]))]

    @property
    def has_other_code(self) -> bool:
        """Whether the code that finished it differs from the code that is running."""
        return self.results["code_sha256"] != provenance.code_sha256()

    def beside(self, name: str) -> Path | None:
        """Returns a file of its workdir, unless the results have been copied out of it."""
        path = self.path.with_name(name)
        return path if self.path.name == "results.json" and path.exists() else None

    def losses(self) -> list[dict[str, Any]]:
        """Returns the loss terms that its workdir's record holds, if that is there and whole."""
        try:
            record = store.Store(self.path.parent).record() if self.beside(store.RECORD) else None
        except store.Damaged as damage:
            log.warning("%s Its losses are left out.", damage)
            return []
        return record["run"]["losses"] if record else []


@dataclasses.dataclass(frozen=True)
class Variant:
    """Runs that differ in their seed or class order alone. Only these are averaged."""

    label: str
    runs: list[Run]

    def values(self, key: str) -> list[Any]:
        """Returns each run's result under `key`."""
        return [run.results[key] for run in self.runs]


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Variants on the same images, tasks and backbone. Only these are compared."""

    title: str
    variants: list[Variant]


def find(paths: Sequence[Path]) -> list[Run]:
    """Reads workdirs, folders that have workdirs or results files under them, and such files."""
    found: dict[Path, Run] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give the workdir of a finished run.")
        runs = [run for file in _candidates(path) if (run := _read(file))]
        if not runs:
            log.warning("Left out %s, which holds no finished run.", path)
        found |= {files.resolved(run.path): run for run in runs}
    if not found:
        raise UserError(
            "There is no finished run to report. Repeat a run's command to finish it, "
            "or score a model from `learn` with `clvit evaluate`."
        )
    if other := sum(run.has_other_code for run in found.values()):
        log.warning("%d run(s) were made by code that differs from the code running now.", other)
    return list(found.values())


def group(runs: Iterable[Run]) -> list[Protocol]:
    """Sorts runs into protocols, and each protocol's into variants."""
    protocols = []
    for members in _grouped(runs, _protocol_of):
        groups = _grouped(members, lambda run: run.settings)
        firsts = [same[0] for same in groups]
        variants = [Variant(_label(same[0], firsts), _distinct(same)) for same in groups]
        variants.sort(
            key=lambda one: ([*METHODS].index(one.runs[0].config["method"]), len(one.label))
        )
        protocols.append(Protocol(_title(variants[0].runs[0]), variants))
    return protocols


def _candidates(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        if path.suffix == ".json":
            yield path
    elif not (path / workdir.MARK).exists():
        if (real := files.resolved(path)) not in above:
            for child in scans.children(path):
                yield from _candidates(child, (*above, real))
    elif (path / "results.json").exists():
        yield path / "results.json"
    elif above:
        log.warning("Left out %s, which holds no finished run.", path)


def _read(path: Path) -> Run | None:
    try:
        results = files.read_json(path)
    except (OSError, ValueError) as error:
        log.warning("Left out %s: %s", path, error)
        return None
    if not (isinstance(results, dict) and results.keys() >= _REQUIRED):
        return None
    return Run(str(path.parent if path.name == "results.json" else path), path, results)


def _grouped(runs: Iterable[Run], identity: Callable[[Run], Any]) -> list[list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[json.dumps(identity(run), sort_keys=True)].append(run)
    return list(groups.values())


def _protocol_of(run: Run) -> list[Any]:
    # Digests stand for the data and the weights, whose paths differ between machines.
    model = {key: value for key, value in run.config.items() if key.startswith("model.")}
    digests = [run.results[key] for key in ("data_sha256", "weights_sha256")]
    return [*digests, model | {"model.weights": ""}, *(run.config[key] for key in _TASK_KEYS)]


def _varied(settings: Sequence[dict[str, Any]]) -> list[str]:
    first = dict(sorted(collections.ChainMap(*settings).items()))
    return [key for key in first if any(own.get(key, first[key]) != first[key] for own in settings)]


def _distinct(runs: Sequence[Run]) -> list[Run]:
    """A repeat is not another seed. Counting it would make the deviation look smaller."""
    by_trial: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: run.config["seed"]):
        if (first := by_trial.setdefault(run.trial, run)) is not run:
            log.warning("Left out %s, which repeats %s.", run.name, first.name)
    return list(by_trial.values())


def _name(run: Run) -> str:
    return run.config["display_name"] or run.config["learner"] or run.config["method"]


def _label(run: Run, compared: Sequence[Run]) -> str:
    """Returns its name, and the settings that tell it from the `compared` runs.

    A display name sets a run apart, so only its namesakes' settings matter then.
    """
    settings, name, usual = dict(run.settings), _name(run), _values_of("")
    among_namesakes = _varied([one.settings for one in compared if _name(one) == name])
    recipe = run.config["recipe"]
    if run.config["display_name"]:
        keys, usual = [key for key in among_namesakes if key in settings], {}
    else:
        varied = _varied([one.settings for one in compared if not one.config["display_name"]])
        keys = [key for key in varied if key in settings and key not in ("method", "learner")]
        if recipe.partition(":")[0] in _NAMED_RECIPES and not settings["learner"]:
            name, usual = recipe.partition(":")[0], _values_of(recipe)
            keys = [*dict.fromkeys(["method", *keys, *sorted(settings.keys() - {"precision"})])]
    settings["file_sha256"] = settings["file_sha256"][:8]
    keys = [key for key in keys if key != "file_sha256" or key in among_namesakes]
    changed = [
        f"{key.removeprefix(f'{name}.')}={str(settings[key]).removesuffix('.0')}"
        for key in keys
        if settings[key] != usual.get(key)
    ]
    return ", ".join([name, *changed])


def _title(run: Run) -> str:
    config, results = run.config, run.results
    backbone = Path(config["model.weights"]).name or (
        f"ConViT of width {config['model.width']} and depth {config['model.depth']}"
    )
    return (
        f"{Path(config['data.source']).name}: {len(run.classes)} classes in "
        f"{len(results['tasks'])} {'domain' if results.get('domains') else 'task'}(s), "
        f"{sum(results['train_counts']):,} training and "
        f"{sum(results['test_counts']):,} {results['split']} images, {backbone} at "
        f"{config['model.image_size']} pixels"
    )


_values_of = functools.cache(recipe_values)
