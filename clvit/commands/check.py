"""Checks that this machine computes rightly, and projects a run's time and memory."""

import argparse
import logging
import os
import time
from pathlib import Path
from typing import Any

from clvit.commands import accelerators, options
from clvit.errors import UserError

log = logging.getLogger(__name__)

_SECONDS = 240  # No stage is started after that, which leaves a minute for the one under way.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `clvit check`."""
    options.add_config(parser, "the run to time (default: demo)")
    parser.add_argument(
        "--out",
        type=options.path,
        default=Path("check.json"),
        metavar="FILE",
        help="where to write the findings (default: check.json)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Prints the findings, and returns 1 if a comparison fails."""
    start = time.monotonic()
    if "cpu" not in (platforms := os.environ.get("JAX_PLATFORMS") or "cpu"):
        os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"  # The reference runs there.
    from clvit import provenance
    from clvit.checkup import comparisons, report, timing
    from clvit.config import checks, loading
    from clvit.data import streams
    from clvit.models import networks
    from clvit.training import devices

    name = arguments.config or "demo"
    config = loading.load(name, arguments.overrides).config
    checks.check(config)
    precision = networks.resolve_precision(config.precision)
    found: dict[str, Any] = {
        "config": name,
        "overrides": arguments.overrides,
        "devices": devices.describe(),
        "precision": precision,
        "cores": streams.cores(),
        "versions": provenance.versions(),
        "warning": accelerators.warn_if_unused(),
        "comparisons": [],
        "projected_seconds": None,
    }
    _refuse_another_file(arguments.out)
    _write(arguments.out, found)  # A bad path is found now, and not after minutes.

    print(f"A step on {devices.describe()}, against float32 on the host's CPU:", flush=True)
    package, level = logging.getLogger("clvit"), logging.getLogger("clvit").level
    package.setLevel(logging.ERROR)  # The small runs' own logs would only confuse.
    for one in comparisons.compare(config, precision):
        print(report.comparison_line(one), flush=True)
        found["comparisons"].append(one._asdict())
    package.setLevel(level)
    failed = sum(not one["passed"] for one in found["comparisons"])
    _write(arguments.out, found)
    if failed:
        print(f"\n{failed} comparison(s) FAILED, so do not train here, and nothing was timed.")
        print(f"Attach {arguments.out} to a report.")
        return 1

    try:
        with devices.computing(precision, config.micro_batches):
            projection = timing.project(config, max(60, _SECONDS - (time.monotonic() - start)))
    except UserError as error:
        _write(arguments.out, found | {"problem": str(error)})
        raise
    found |= report.of_timing(projection, config.data.workers, streams.cores())
    _write(arguments.out, found)
    print(f"\n{name}, in {precision}:\n{report.timing_text(found)}")
    if not arguments.config:
        print("To time another run, add its --config.")
    print(f"All comparisons passed. The findings are in {arguments.out}.")
    return 0


def _refuse_another_file(path: Path) -> None:
    if path.exists() and (path.is_dir() or b'"projected_seconds"' not in path.read_bytes()):
        raise UserError(f"{path} exists, and is no earlier check's file. Choose another --out.")


def _write(path: Path, found: dict[str, Any]) -> None:
    from clvit import files

    with files.writing_to(path.parent):
        files.write_json(path, found)
