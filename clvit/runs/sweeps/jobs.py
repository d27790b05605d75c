"""Expands a sweep into its runs, one for each row and seed."""

import dataclasses
import hashlib
import itertools
import re
import urllib.parse
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from clvit.errors import UserError

_LONGEST_NAME = 120


@dataclasses.dataclass(frozen=True)
class Row:
    """One config, to be run over seeds.

    Attributes:
        name: Names its folder. Rows of the same name are the same in every named sweep.
        config: A config file or a shipped one's name, with any variant.
        overrides: Config values by key, as strings in command-line form.
        published: The paper's figures for exactly this config, by their key in `results.json`.
    """

    name: str
    config: str
    overrides: Mapping[str, str]
    published: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Rows, the seeds that they take by default, and what they are for."""

    title: str
    rows: list[Row]
    seeds: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    config: str
    overrides: Mapping[str, str]
    workdir: Path

    def arguments(self) -> list[str]:
        """Returns the command line that runs it, without the program."""
        flags = (f"--config.{key}={text}" for key, text in self.overrides.items())
        return [f"--config={self.config}", f"--workdir={self.workdir}", *flags]


def crossed(rows: Sequence[Row], grid: Sequence[str], skipped: Collection[str] = ()) -> list[Row]:
    """Returns each row at every combination of the `grid`'s axes, each given as "KEY=A,B".

    The axes of the `skipped` keys are left out.
    """
    axes: dict[str, list[str]] = {}
    for axis in grid:
        key, _, listed = axis.removeprefix("config.").partition("=")
        if key == "seed":
            raise UserError(f"Seeds are not part of the grid. Use --seeds={listed}.")
        if not listed or key in axes:
            raise UserError(f"--grid={axis} is not valid. Give each key once, as --grid=KEY=A,B.")
        # A comma inside brackets belongs to a value that is a list.
        axes[key] = [*dict.fromkeys(re.split(r",(?![^(\[]*[)\]])", listed))]
    axes = {key: values for key, values in axes.items() if key not in skipped}
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return [
        Row(
            ",".join(filter(None, [row.name, *map("=".join, point.items())])),
            row.config,
            {**row.overrides, **point},
        )
        for row in rows
        for point in points
    ]


def twins(rows: Sequence[Row]) -> list[str]:
    """Returns the names of the first group of rows with equal configs and overrides, if any."""
    for row in rows:
        alike = [one for one in rows if (one.config, one.overrides) == (row.config, row.overrides)]
        if len(alike) > 1:
            return [one.name for one in alike]
    return []


def expand(rows: Sequence[Row], seeds: Sequence[int], out: Path) -> list[Job]:
    """Lists the runs seed by seed, so that a sweep that is cut short has whole comparisons."""
    return [
        Job(row.config, {**row.overrides, "seed": str(seed)}, out / _folder(row) / f"seed{seed}")
        for seed in dict.fromkeys(seeds)
        for row in rows
    ]


def _folder(row: Row) -> str:
    name = urllib.parse.quote(row.name, safe="=,+")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
