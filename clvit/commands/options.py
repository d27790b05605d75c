"""Arguments that several commands share."""

import argparse
import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from clvit.data.sources.hints import LAYOUTS, TWINS, Hints
from clvit.errors import UserError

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


class _OneConfig(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        text: object,
        flag: str | None = None,
    ) -> None:
        if namespace.config is not None:
            raise UserError(
                f"--config is given twice, as {namespace.config} and {text}. Give one, or compare "
                "them with `clvit sweep`."
            )
        namespace.config = text


def add_config(
    parser: argparse.ArgumentParser, purpose: str, required: bool = False, many: bool = False
) -> None:
    """Adds --config, and with it --config.KEY=VALUE, which `parse` gathers as `overrides`."""
    parser.add_argument(
        "--config",
        action="append" if many else _OneConfig,
        required=required,
        metavar="FILE[:VARIANT]",
        help=f"{purpose}. --config.KEY=VALUE overrides one of its values",
    )
    parser.set_defaults(overrides={})


def add_model(parser: argparse.ArgumentParser, takes_exports: bool = False) -> None:
    """Adds MODEL_DIR."""
    kinds = "a model, a finished workdir or an export" if takes_exports else "the model's folder"
    parser.add_argument("model", type=path, metavar="MODEL_DIR", help=kinds)


def add_images(parser: argparse.ArgumentParser) -> None:
    """Adds PATH..."""
    parser.add_argument(
        "paths",
        nargs="+",
        type=path,
        metavar="PATH",
        help="an image, or a folder or an archive with images in it",
    )


def add_source(parser: argparse.ArgumentParser) -> None:
    """Adds SOURCE."""
    parser.add_argument(
        "folder",
        type=path,
        metavar="SOURCE",
        help="a folder or archive with a folder for each class, or a table of labels",
    )


def add_hints(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say how to read SOURCE, which `hints` gathers."""
    parser.add_argument(
        "--layout",
        choices=LAYOUTS,
        default="auto",
        metavar="L",
        help=f"how the source's folders are arranged: {', '.join(LAYOUTS)}",
    )
    for flag, metavar, purpose in (
        ("--images", "DIR", "the folder or archive of a table's images"),
        ("--path-column", "C", "the table's column of image paths"),
        ("--label-column", "C", "the table's column of class names"),
        ("--group-column", "C", "a column such as the patient, whose images are held out together"),
        ("--encoding", "NAME", "the code page of a table or a zip, such as cp1251"),
    ):
        parser.add_argument(flag, default="", metavar=metavar, help=purpose)


def add_twins(parser: argparse.ArgumentParser) -> None:
    """Adds --twins, which `hints` also gathers."""
    parser.add_argument(
        "--twins",
        choices=TWINS,
        default="",
        help="whether names such as Roses and roses are one class",
    )


def add_pixel_range(parser: argparse.ArgumentParser) -> None:
    """Adds --pixel-range."""
    parser.add_argument(
        "--pixel-range",
        metavar="LOW:HIGH",
        help="the values of black and white in images of more than 8 bits, such as 0:4095",
    )


def add_report(parser: argparse.ArgumentParser) -> None:
    """Adds --report."""
    parser.add_argument(
        "--report", type=path, metavar="DIR", help="write a web page with the images into DIR"
    )


def add_unknown_rate(parser: argparse.ArgumentParser) -> None:
    """Adds --unknown-rate."""
    parser.add_argument(
        "--unknown-rate",
        type=share,
        metavar="R",
        help="the fraction of known-class images that may be marked unknown (default: 0.05)",
    )


def add_rates(parser: argparse.ArgumentParser, sets: str) -> None:
    """Adds --unknown-rate and --coverage, whose help begins with `sets`."""
    add_unknown_rate(parser)
    parser.add_argument(
        "--coverage",
        type=share,
        metavar="P",
        help=f"{sets} hold the right class for this fraction of known-class images, such as 0.95",
    )


def add_fast(parser: argparse.ArgumentParser) -> None:
    """Adds --fast."""
    parser.add_argument(
        "--fast",
        action="store_true",
        help="on a CPU, compute in 8 bits, which is faster. It keeps checking against float32",
    )


def hints(arguments: argparse.Namespace) -> Hints:
    """Returns what the flags of `add_hints` say, with --label and --twins if they are declared."""
    given = {
        field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Hints)
    }
    return Hints(**{name: value for name, value in given.items() if value is not None})


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Reads the arguments."""
    if parser.get_default("overrides") is not None:
        for flag in {word.partition("=")[0] for word in argv if word.startswith(_OVERRIDE)}:
            parser.add_argument(flag, action=_Override, help=argparse.SUPPRESS)
    return parser.parse_intermixed_args(argv)


def path(text: str) -> Path:
    """Reads a path or a bucket's URL."""
    from clvit.storage import files

    if not text:
        raise argparse.ArgumentTypeError("a path cannot be empty")
    return files.as_path(text)


def count(text: str) -> int:
    """Reads a whole number above 0."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def share(text: str) -> float:
    """Reads a number between 0 and 1."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a share between 0 and 1. For 5%, give 0.05")


def program() -> str:
    """Returns the words that start this program again, in the environment that it runs in."""
    if not sys.argv[0].endswith(".py"):
        return "clvit"
    return shlex.join([sys.orig_argv[0], sys.argv[0]])
