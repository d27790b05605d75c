"""Runs a config through its tasks, or resumes it. The word `train` may be left out."""

import argparse
import logging
from pathlib import Path

from clvit.commands import accelerators, hosts, options
from clvit.version import __version__

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the default command, which runs a config through its tasks."""
    parser.usage = (
        "%(prog)s --config=FILE[:VARIANT] [--workdir=DIR] [--config.KEY=VALUE ...]\n"
        "       clvit COMMAND ..."
    )
    options.add_config(parser, "a config file, or a shipped one's name", required=True)
    parser.add_argument(
        "--workdir",
        type=options.path,
        metavar="DIR",
        help="where to save and resume (default: runs/NAME)",
    )
    parser.add_argument(
        "--prepare-only", action="store_true", help="fetch what the run needs, and stop"
    )
    parser.add_argument("--version", action="version", version=f"clvit {__version__}")
    hosts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Trains, then prints the scores on stdout."""
    import jax

    from clvit.config import loading
    from clvit.runs import experiment
    from clvit.runs.reports.page import run_page
    from clvit.runs.reports.summary import summary

    loaded = loading.load(arguments.config, arguments.overrides)
    if arguments.prepare_only:
        experiment.prepare(loaded.config)
        log.info("Prepared. This config now runs without a network.")
        return
    hosts.join(arguments)
    accelerators.warn_if_unused()
    advice = ""
    if not loaded.variant and "cpu" in loaded.variants and jax.default_backend() == "cpu":
        advice = (
            f"This config is sized for accelerators: on a CPU, use --config={arguments.config}:cpu."
        )
    workdir = arguments.workdir or Path("runs", loaded.name)
    results = experiment.run(loaded.config, workdir, advice, arguments.overrides)
    if jax.process_index():
        return
    print(summary(results), flush=True)
    page = run_page(workdir)
    print(f"The results are in {workdir / 'results.json'}, and the figures in {page}.")
    if loaded.next_steps and not arguments.overrides:  # They are for a first run, not a sweep's.
        print("\nTry next:")
        for purpose, flags in loaded.next_steps.items():
            print(f"  # {purpose}\n  {options.program()} {flags}")
