"""Runs a grid of config values, or one of the papers' tables, over seeds."""

import argparse
import dataclasses
import fnmatch
import logging
import multiprocessing
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from clvit.commands import options
from clvit.errors import UserError, did_you_mean
from clvit.runs.sweeps import jobs
from clvit.runs.sweeps.jobs import Job, Row
from clvit.runs.sweeps.named import SWEEPS

log = logging.getLogger(__name__)

_Main = Callable[[Sequence[str]], int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `sweep`."""
    listed = (name for name in SWEEPS if ":" not in name and not re.match("league.*_search", name))
    named = (f"  {name:<22}{SWEEPS[name].title}" for name in listed)
    heading = "named sweeps (NAME:cpu is sized for a CPU, and the papers' NAME:quick for minutes):"
    search = "Each league has a NAME_search, which tunes its methods on validation images."
    parser.epilog = "\n".join([heading, *named, search])
    parser.add_argument("name", nargs="?", metavar="NAME", help="a named sweep")
    options.add_config(parser, "or else the config to vary")
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=A,B", help="values to try; repeatable"
    )
    parser.add_argument(
        "--seeds", type=_seeds, metavar="0,1,2", help="default: the paper's, or the config's"
    )
    parser.add_argument(
        "--only", default="*", metavar="PATTERN", help="the rows to keep, such as 'cifar-*'"
    )
    parser.add_argument(
        "--out", type=options.path, metavar="DIR", help="holds the workdirs (default: runs/NAME)"
    )
    parser.add_argument(
        "--print", action="store_true", help="print the commands, one a line, and run nothing"
    )


def run(arguments: argparse.Namespace) -> int:
    """Runs what has not finished and writes the report. Returns 1 if a run failed."""
    from clvit.config import checks, loading, resuming
    from clvit.runs.reports import formats, league, page, runs, tables
    from clvit.storage import workdir

    out, planned = _plan(arguments)
    for job in planned:  # A mistake in the last run should not wait for all the others.
        config = loading.load(job.config, job.overrides).config
        checks.check(config)
        resuming.config_for_resume(job.workdir, config, job.overrides, may_move=False)
    if arguments.print:
        for job in planned:
            print(options.program(), shlex.join(job.arguments()))
        return 0

    _fetch_weights([job for job in planned if not workdir.is_finished(job.workdir)])
    failed = []
    for number, job in enumerate(planned, start=1):
        is_finished = workdir.is_finished(job.workdir)
        state = " is finished" if is_finished else ""
        log.info("Run %d/%d: %s%s.", number, len(planned), job.workdir, state)
        if not is_finished and (status := _run_apart(arguments.main, job.arguments())):
            log.warning("%s failed with status %d.", job.workdir, status)
            failed.append(job)
    if finished := [job.workdir for job in planned if job not in failed]:
        found = runs.find(finished)
        protocols = runs.group(found)
        briefs = league.briefs(protocols) if league.is_wanted(protocols) else []
        for table in briefs or map(tables.brief, protocols):
            print(f"\n{table.caption}\n{formats.as_text(table)}\n")
        print(f"The report is {page.write_report(found, out / 'report')}.")
    if failed:
        log.error(
            "%d of %d runs failed. The same command tries them again:", len(failed), len(planned)
        )
        log.error("%s", "\n".join(f"  {job.workdir}" for job in failed))
    return 1 if failed else 0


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
        loaded = loading.load(arguments.config, overrides)
        name, seeds = f"{loaded.name}-sweep", [loaded.config.seed]
        rows = [Row("", arguments.config, {})]
    elif sweep := SWEEPS.get(arguments.name):
        name, seeds, rows = arguments.name.replace(":", "-"), [*sweep.seeds], sweep.rows
    else:
        raise UserError(
            f"There is no sweep {arguments.name}.{did_you_mean(arguments.name, SWEEPS)} "
            "`sweep --help` lists the names."
        )
    rows = [dataclasses.replace(row, overrides={**row.overrides, **overrides}) for row in rows]
    rows = jobs.crossed(rows, arguments.grid)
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


def _seeds(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a list such as 0,1,2") from None


def _run_apart(main: _Main, argv: Sequence[str]) -> int:
    """In a process of its own, a run can crash or exhaust the memory and the sweep goes on."""
    child = multiprocessing.get_context("spawn").Process(target=_exit_with, args=(main, argv))
    child.start()
    try:
        child.join()
    finally:  # If the sweep is stopped, so is its run, which then saves.
        child.terminate()
        child.join()
    return child.exitcode or 0


def _exit_with(main: _Main, argv: Sequence[str]) -> None:
    raise SystemExit(main(argv))
