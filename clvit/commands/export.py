"""Writes a model as safetensors and a jax.export program, or as ONNX, to serve without clvit."""

import argparse

from clvit.commands import options
from clvit.export import exporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `export`."""
    options.add_model(parser, takes_exports=True)
    parser.add_argument("--out", required=True, type=options.path, metavar="DIR")
    parser.add_argument(
        "--format",
        choices=exporting.FORMATS,
        default="safetensors",
        help="onnx is one file that takes images of any size",
    )
    parser.add_argument(
        "--int8", action="store_true", help="ONNX in 8 bits: smaller, and faster on a CPU"
    )
    parser.add_argument(
        "--check-on",
        action="append",
        default=[],
        type=options.path,
        metavar="PATH",
        help="images of your own, on which the ONNX export must agree with predict",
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
