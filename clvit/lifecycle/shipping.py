"""Chooses the kind of export, and says what was written."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clvit.errors import UserError

if TYPE_CHECKING:  # The command line reads `FORMATS` before it imports anything slow.
    from clvit.lifecycle.predictor import Predictor

WEIGHTS, GRAPH = "model.safetensors", "model.onnx"
FORMATS = ("safetensors", "onnx")

log = logging.getLogger(__name__)


def check(kind: str, int8: bool, check_on: Sequence[Path]) -> None:
    """Raises unless the options go together."""
    if kind not in FORMATS:
        raise UserError(f"An export's format is {' or '.join(FORMATS)}, not {kind!r}.")
    if kind != "onnx" and (int8 or check_on):
        raise UserError("--int8 and --check-on are for ONNX. Add --format=onnx.")


def export(
    predictor: "Predictor", out: Path, kind: str, int8: bool, check_on: Sequence[Path]
) -> str:
    """Writes the export, and returns a few lines about it."""
    check(kind, int8, check_on)
    if kind == "safetensors":
        account, other = _as_safetensors(predictor, out), out / GRAPH
    else:
        account, other = _as_onnx(predictor, out, int8, check_on), out / WEIGHTS
    if other.exists():
        log.warning("%s stays as it was. Export it again if the model has changed.", other)
    return account


def _as_safetensors(predictor: "Predictor", out: Path) -> str:
    from clvit.lifecycle import exports

    return f"Wrote {', '.join(exports.write(predictor, out))} to {out}."


def _as_onnx(predictor: "Predictor", out: Path, int8: bool, check_on: Sequence[Path]) -> str:
    from clvit.lifecycle import onnx_exports

    megabytes, agreements = onnx_exports.write(predictor, out, int8, check_on)
    lines = [f"Wrote {GRAPH} ({megabytes:.1f} MB) and README.md to {out}. Beside predict:"]
    lines += [f"  {agreement}" for agreement in agreements]
    if int8 and not check_on:
        lines.append("To see what 8 bits change on your own images, add --check-on=FOLDER.")
    return "\n".join(lines)
