"""The default command: runs a config through its tasks."""

import argparse
import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

log = logging.getLogger(__name__)

_OVERRIDE = "config."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Reads the arguments. Each override arrives as an attribute named "config.KEY"."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s --config=FILE[:VARIANT] [--workdir=DIR] [--config.KEY=VALUE ...]",
        description="Teaches a Vision Transformer new classes without losing the old ones.",
        epilog="--config.KEY=VALUE overrides a value, as in --config.seed=1. Try --config=demo.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:VARIANT]",
        help="a config file, or a shipped one's name",
    )
    parser.add_argument(
        "--workdir", type=Path, metavar="DIR", help="where to save and resume (default: runs/NAME)"
    )
    parser.add_argument(
        "--prepare-only", action="store_true", help="fetch what the run needs, and stop"
    )
    for flag in {word.partition("=")[0] for word in argv if word.startswith(f"--{_OVERRIDE}")}:
        parser.add_argument(flag, dest=flag.removeprefix("--"), help=argparse.SUPPRESS)
    return parser.parse_args(argv)


def run(arguments: argparse.Namespace) -> None:
    """Trains, then prints the scores on stdout."""
    import jax

    from clvit import experiment
    from clvit.config import loading
    from clvit.reports.summary import summary

    overrides = {
        name.removeprefix(_OVERRIDE): text
        for name, text in vars(arguments).items()
        if name.startswith(_OVERRIDE)
    }
    loaded = loading.load(arguments.config, overrides)
    if arguments.prepare_only:
        experiment.prepare(loaded.config)
        log.info("Prepared. This config now runs without a network.")
        return
    advice = ""
    if "cpu" in loaded.other_variants and jax.default_backend() == "cpu":
        advice = (
            f"This config is sized for accelerators: on a CPU, use --config={arguments.config}:cpu."
        )
    workdir = (arguments.workdir or Path("runs", loaded.name)).expanduser()
    print(summary(experiment.run(loaded.config, workdir, advice)))
    print(f"The results are in {workdir / 'results.json'}.")
    if loaded.next_steps:
        print("\nTry next:")
    for purpose, flags in loaded.next_steps.items():
        print(f"  # {purpose}\n  {_program()} {flags}")


def _program() -> str:
    """Returns the words that start this program again, in the environment that it runs in."""
    if not sys.argv[0].endswith(".py"):
        return "clvit"
    return shlex.join([sys.orig_argv[0], sys.argv[0]])
