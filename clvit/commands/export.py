"""Writes a model as safetensors and a jax.export program, or as ONNX, to serve without clvit."""

import argparse

from clvit.commands import options
from clvit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `export`."""
    options.add_model(parser, takes_exports=True)
    parser.add_argument("--out", required=True, type=options.path, metavar="DIR")
    parser.add_argument(
        "--format",
        choices=("safetensors", "onnx"),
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
        help="images of your own, on which the ONNX file is also compared with predict",
    )


def run(arguments: argparse.Namespace) -> None:
    """Exports, and prints what was written."""
    if arguments.format != "onnx" and (arguments.int8 or arguments.check_on):
        raise UserError("--int8 and --check-on are for ONNX. Add --format=onnx.")
    from clvit.lifecycle import exports, onnx_exports, serving

    predictor, _ = serving.open_model(arguments.model, needs_thresholds=True)
    if arguments.format != "onnx":
        print(f"Wrote {', '.join(exports.write(predictor, arguments.out))} to {arguments.out}.")
        return
    written = onnx_exports.write(predictor, arguments.out, arguments.int8, arguments.check_on)
    print(f"Wrote model.onnx ({written.megabytes:.1f} MB) and README.md to {arguments.out}.")
    print("Compared with predict:", *written.agreements, sep="\n  ")
    if arguments.int8 and not arguments.check_on:
        print("To see what 8 bits change on your own images, add --check-on=FOLDER.")
