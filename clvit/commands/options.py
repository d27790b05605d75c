"""Arguments that several commands share."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

_OVERRIDE = "--config."


class _Override(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        text: object,
        flag: str | None = None,
    ) -> None:
        namespace.overrides = namespace.overrides | {str(flag).removeprefix(_OVERRIDE): text}


def add_config(parser: argparse.ArgumentParser, purpose: str, required: bool = False) -> None:
    """Adds --config, and with it --config.KEY=VALUE, which `parse` gathers as `overrides`."""
    parser.add_argument(
        "--config",
        required=required,
        metavar="FILE[:VARIANT]",
        help=f"{purpose}. --config.KEY=VALUE overrides one of its values",
    )
    parser.set_defaults(overrides={})


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Reads the arguments."""
    if parser.get_default("overrides") is not None:
        for flag in {word.partition("=")[0] for word in argv if word.startswith(_OVERRIDE)}:
            parser.add_argument(flag, action=_Override, help=argparse.SUPPRESS)
    return parser.parse_intermixed_args(argv)


def path(text: str) -> Path:
    """Reads a path. A shell leaves the ~ of --out=~/runs alone."""
    return Path(text).expanduser()


def program() -> str:
    """Returns the words that start this program again, in the environment that it runs in."""
    if not sys.argv[0].endswith(".py"):
        return "clvit"
    return shlex.join([sys.orig_argv[0], sys.argv[0]])
