"""Checks that this machine computes correctly, and estimates a run's time and memory."""

import argparse
import functools
import logging
import os
import re
import time
from pathlib import Path
from typing import Any

from clvit.commands import accelerators, options
from clvit.errors import UserError

log = logging.getLogger(__name__)

_MOST_CARDS = 16
_SECONDS = 240  # No stage is started after that, which leaves a minute for the one under way.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `clvit check`."""
    options.add_config(parser, "the config to time (default: demo)")
    parser.add_argument(
        "--target",
        metavar="h100[:CARDS]",
        help="only compile the run for these GPUs, which need not be present",
    )
    parser.add_argument(
        "--hlo",
        type=options.path,
        metavar="DIR",
        help="with --target, write each compiled program to this new folder",
    )
    parser.add_argument(
        "--out",
        type=options.path,
        default=Path("check.json"),
        metavar="FILE",
        help="where to write the results (default: check.json)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Prints the findings, and returns 1 if a comparison fails or a program does not compile."""
    if arguments.hlo and not arguments.target:
        raise UserError("--hlo needs a GPU to compile for. Add --target=h100.")
    _refuse_another_file(arguments.out)
    return _check_target(arguments) if arguments.target else _check_this_machine(arguments)


def _check_target(arguments: argparse.Namespace) -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Its devices stand in for the cards.
    import jax

    from clvit.config import loading
    from clvit.runs.check import cards, report, target
    from clvit.storage import provenance

    kind, _, count = arguments.target.lower().partition(":")
    if kind not in cards.CARDS or (count or "1") not in map(str, range(1, _MOST_CARDS + 1)):
        raise UserError(
            f"--target={arguments.target} is unknown. Use {' or '.join(cards.CARDS)}. For several "
            f"GPUs, up to {_MOST_CARDS}, add their number, as in h100:8."
        )
    if arguments.hlo and arguments.hlo.exists():
        raise UserError(f"{arguments.hlo} exists. Choose a new folder for --hlo.")
    jax.config.update("jax_num_cpu_devices", int(count or 1))
    name, card = arguments.config or "demo", cards.CARDS[kind]
    config = loading.load(name, arguments.overrides).config
    found = _heading(arguments) | {"target": arguments.target, "versions": provenance.versions()}
    _write(arguments.out, found)  # A bad path is found now, and not after minutes.
    try:
        found |= target.rehearse(config, card, functools.partial(_write_hlo, arguments.hlo))
    except target.Refused as error:
        _write(arguments.out, found | {"problem": str(error)})
        print(f"FAILED to compile {str(error)[:400]}\nAttach {arguments.out} to a bug report.")
        return 1
    _write(arguments.out, found)
    print(f"{name} on {count or 1} x {kind.upper()}, in {found['precision']}:")
    print(report.target_text(found, card))
    print(f"The results are in {arguments.out}.")
    return 0 if report.largest_bytes(found) <= card.memory_bytes else 1


def _check_this_machine(arguments: argparse.Namespace) -> int:
    start = time.monotonic()
    if "cpu" not in (platforms := os.environ.get("JAX_PLATFORMS") or "cpu"):
        os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"  # The reference runs there.
    from clvit.config import checks, loading
    from clvit.data import streams
    from clvit.models import networks
    from clvit.runs.check import comparisons, report, timing
    from clvit.storage import provenance
    from clvit.training import devices

    name = arguments.config or "demo"
    config = loading.load(name, arguments.overrides).config
    checks.check(config)
    precision = networks.resolve_precision(config.precision)
    found: dict[str, Any] = _heading(arguments) | {
        "devices": devices.describe(),
        "precision": precision,
        "cores": streams.cores(),
        "versions": provenance.versions(),
        "warning": accelerators.warn_if_unused(),
        "comparisons": [],
    }
    _write(arguments.out, found)  # A bad path is found now, and not after minutes.

    print(f"Comparing training on {devices.describe()} with float32 on the CPU:", flush=True)
    package, level = logging.getLogger("clvit"), logging.getLogger("clvit").level
    package.setLevel(logging.ERROR)  # The small runs' own logs would only confuse.
    for one in comparisons.compare(config, precision):
        print(report.comparison_line(one), flush=True)
        found["comparisons"].append(one._asdict())
    package.setLevel(level)
    failed = sum(not one["passed"] for one in found["comparisons"])
    _write(arguments.out, found)
    if failed:
        print(f"\n{failed} comparison(s) FAILED. Do not train on this machine.")
        print(f"Attach {arguments.out} to a bug report.")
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
        print("That was the demo. To time another config, add --config=NAME.")
    print(f"All comparisons passed. The results are in {arguments.out}.")
    return 0


def _heading(arguments: argparse.Namespace) -> dict[str, Any]:
    name = arguments.config or "demo"
    return {"config": name, "overrides": arguments.overrides, "projected_seconds": None}


def _write_hlo(folder: Path | None, name: str, text: str) -> None:
    from clvit.storage import files

    if folder:
        with files.writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stem = f"{len([*folder.iterdir()]):02}-{re.sub(r'[^a-zA-Z0-9]+', '_', name)}"
            files.write_bytes(folder / f"{stem}.hlo", text.encode())


def _refuse_another_file(path: Path) -> None:
    if path.exists() and (path.is_dir() or b'"projected_seconds"' not in path.read_bytes()):
        raise UserError(f"{path} exists and was not written by `check`. Choose another --out.")


def _write(path: Path, found: dict[str, Any]) -> None:
    from clvit.storage import files

    with files.writing_to(path.parent):
        files.write_json(path, found)
