"""Writes a model in a format that runs without clvit."""

import argparse

from clvit.commands import options
from clvit.export import exporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `export`."""
    options.add_model(parser, takes_exports=True)
    parser.add_argument(
        "--out", required=True, type=options.path, metavar="DIR", help="the folder to write to"
    )
    parser.add_argument(
        "--format",
        choices=exporting.FORMATS,
        default="safetensors",
        help="safetensors (the default) is for transformers and JAX, and onnx for ONNX runtimes",
    )
    parser.add_argument(
        "--int8", action="store_true", help="quantise the ONNX file to 8 bits, for speed on a CPU"
    )
    parser.add_argument(
        "--check-on",
        action="append",
        default=[],
        type=options.path,
        metavar="PATH",
        help="also check the ONNX file against `predict` on these images",
    )


def run(arguments: argparse.Namespace) -> None:
    """Exports, and prints what was written."""
    from clvit.api.loading import open_model

    exporting.check(arguments.format, arguments.int8, arguments.check_on)
    predictor, _ = open_model(arguments.model, needs_thresholds=True)
    print(
        exporting.export(
            predictor, arguments.out, arguments.format, arguments.int8, arguments.check_on
        )
    )
