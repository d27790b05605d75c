"""Compares configs, a grid of their values, or one of the papers' tables, over seeds."""

import argparse
import dataclasses
import fnmatch
import logging
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from clvit.commands import options, scheduling
from clvit.errors import UserError, did_you_mean
from clvit.runs.sweeps import jobs
from clvit.runs.sweeps.jobs import Job, Row
from clvit.runs.sweeps.named import SWEEPS

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `sweep`."""
    listed = (name for name in SWEEPS if ":" not in name and not re.match("league.*_search", name))
    named = (f"  {name:<22}{SWEEPS[name].title}" for name in listed)
    heading = "named sweeps (NAME:cpu is sized for a CPU, and the papers' NAME:quick for minutes):"
    search = "Each league has a NAME_search, which tunes its methods on validation images."
    parser.epilog = "\n".join([heading, *named, search])
    parser.usage = "%(prog)s (NAME | --config FILE ...) [options]"
    parser.add_argument("name", nargs="?", metavar="NAME", help="a named sweep")
    options.add_config(parser, "a config to run; repeatable", many=True)
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=A,B", help="values to try; repeatable"
    )
    parser.add_argument(
        "--seeds",
        type=_seeds,
        metavar="0,1,2",
        help="the seeds (default: the sweep's or the config's)",
    )
    parser.add_argument(
        "--only", default="*", metavar="PATTERN", help="the rows to keep, such as 'cifar-*'"
    )
    parser.add_argument(
        "--out",
        type=options.path,
        metavar="DIR",
        help="the folder for the runs (default: runs/NAME)",
    )
    parser.add_argument(
        "--jobs",
        type=options.count,
        default=1,
        metavar="N",
        help="runs at a time, which divide the GPUs or the cores",
    )
    parser.add_argument("--print", action="store_true", help="print the commands, and run nothing")


def run(arguments: argparse.Namespace) -> int:
    """Runs what has not finished and writes the report. Returns 1 if a run failed."""
    from clvit.storage import workdir

    out, planned = _plan(arguments)
    for job in planned:  # A mistake in the last run should not wait for all the others.
        _check(job)
    if arguments.print:
        for job in planned:
            print(options.program(), shlex.join(job.arguments()))
        return 0

    _fetch_weights([job for job in planned if not workdir.is_finished(job.workdir)])
    failed = scheduling.run_all(arguments.main, planned, arguments.jobs)
    if finished := [job.workdir for job in planned if job not in failed]:
        _report(finished, out, compares_configs=len(arguments.config or ()) > 1)
    if failed:
        log.error(
            "%d of %d runs failed. The same command tries them again:", len(failed), len(planned)
        )
        log.error("%s", "\n".join(f"  {job.workdir}" for job in failed))
    return 1 if failed else 0


def _check(job: Job) -> None:
    from clvit.config import checks, loading, resuming
    from clvit.storage import files

    config = loading.load(job.config, job.overrides).config
    checks.check(config)
    resuming.config_for_resume(job.workdir, config, job.overrides, may_move=False)
    # The row's other seeds may be left from a sweep before the file was edited.
    if config.file_sha256 and (row := job.workdir.parent).exists():
        for other in files.listing(row):
            if re.fullmatch(r"seed\d+", other.name):
                resuming.require_same_file(other, config)


def _report(finished: Sequence[Path], out: Path, compares_configs: bool) -> None:
    from clvit.runs.reports import formats, league, page, runs, tables

    found = runs.find(finished)
    protocols = runs.group(found)
    is_league = league.is_wanted(protocols) and not compares_configs
    briefs = league.briefs(protocols) if is_league else []
    for table in briefs or map(tables.brief, page.shown(protocols)):
        print(f"\n{table.caption}\n{formats.as_text(table, has_bold=sys.stdout.isatty())}\n")
    if compares_configs and len(protocols) > 1:
        log.warning(
            "These configs differ in their images, tasks or backbones, so they cannot share a "
            "table. Build them on the same config and variant."
        )
    print(f"The report is {page.write_report(found, out / 'report')}.")


def _fetch_weights(planned: list[Job]) -> None:
    """Says at the start which checkpoints are missing. The runs that have theirs still go on."""
    from clvit.config import loading
    from clvit.models import pretrained

    sources = [loading.load(job.config, job.overrides).config.model.weights for job in planned]
    for source in filter(None, dict.fromkeys(sources)):
        try:
            pretrained.fetch(source)
        except UserError as error:
            log.warning("%d run(s) will fail. %s", sources.count(source), error)


def _plan(arguments: argparse.Namespace) -> tuple[Path, list[Job]]:
    from clvit.config import loading

    overrides = arguments.overrides
    if bool(arguments.name) == bool(arguments.config):
        raise UserError("Give either a named sweep or --config. `sweep --help` lists the names.")
    if "seed" in overrides:
        raise UserError(f"A sweep sets the seed itself. Use --seeds={overrides['seed']}.")
    if arguments.config:
        first = loading.load(arguments.config[0], {})
        name, seeds = f"{first.name}-sweep", [first.config.seed]
        rows = _rows_of(arguments.config, overrides, arguments.grid)
    elif sweep := SWEEPS.get(arguments.name):
        name, seeds = arguments.name.replace(":", "-"), [*sweep.seeds]
        rows = [
            dataclasses.replace(row, overrides={**row.overrides, **overrides}) for row in sweep.rows
        ]
        rows = jobs.crossed(rows, arguments.grid)
    else:
        raise UserError(
            f"There is no sweep {arguments.name}.{did_you_mean(arguments.name, SWEEPS)} "
            "`sweep --help` lists the names."
        )
    if not (kept := [row for row in rows if fnmatch.fnmatchcase(row.name, arguments.only)]):
        names = ", ".join(row.name for row in rows)
        raise UserError(f"--only={arguments.only} matches none of the rows: {names}.")
    if twins := jobs.twins(kept):
        log.warning(
            "With these flags the rows %s are one and the same run. --only=PATTERN keeps fewer.",
            ", ".join(twins),
        )
    out = arguments.out or Path("runs", name)
    return out, jobs.expand(kept, arguments.seeds or seeds, out)


def _rows_of(specs: Sequence[str], overrides: Mapping[str, str], grid: Sequence[str]) -> list[Row]:
    """Returns the configs' rows. A key that only some of them read is varied for those alone."""
    from clvit.config import checks, loading, unused_keys

    if len(specs) == 1:
        return jobs.crossed([Row("", specs[0], overrides)], grid)
    keys = [loading.flatten(loading.load(spec, {}).config).keys() for spec in specs]
    rows: list[Row] = []
    read = []
    for spec, own in zip(specs, keys, strict=True):
        lacking = set().union(*keys) - own  # Another config's own keys.
        kept = {key: text for key, text in overrides.items() if key not in lacking}
        loaded = loading.load(spec, kept)
        if any(row.name == loaded.name for row in rows):
            raise UserError(f"Two configs are named {loaded.name}. Rename one file, or drop it.")
        checks.check(loaded.config)
        rows.append(Row(loaded.name, spec, kept))
        read.append(own - unused_keys.find(loading.values_of(loaded.config)).keys())
    pairs = zip(rows, read, strict=True)
    return [
        one for row, own in pairs for one in jobs.crossed([row], grid, set().union(*read) - own)
    ]


def _seeds(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a list such as 0,1,2") from None
