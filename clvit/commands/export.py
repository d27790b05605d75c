"""Writes a model as safetensors and as a jax.export program, to serve without clvit."""

import argparse

from clvit.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `export`."""
    options.add_model(parser)
    parser.add_argument("--out", required=True, type=options.path, metavar="DIR")


def run(arguments: argparse.Namespace) -> None:
    """Exports, and prints what was written."""
    from clvit.lifecycle import exports, serving

    predictor, _ = serving.open_model(arguments.model)
    names = exports.write(predictor, arguments.out)
    print(f"Wrote {', '.join(names)} to {arguments.out}.")
