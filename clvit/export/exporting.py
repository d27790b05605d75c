"""Chooses the kind of export. Each kind has slow imports, so only the chosen one is imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clvit.errors import UserError

if TYPE_CHECKING:  # The command line reads `FORMATS` before it imports anything slow.
    from clvit.classifier.predictor import Predictor

FORMATS = ("safetensors", "onnx")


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
        from clvit.export import safetensors_export

        return f"Wrote {', '.join(safetensors_export.write(predictor, out))} to {out}."
    from clvit.export import onnx_export

    megabytes, agreements = onnx_export.write(predictor, out, int8, check_on)
    lines = [f"Wrote an ONNX export ({megabytes:.1f} MB) to {out}. Beside predict:"]
    lines += [f"  {agreement}" for agreement in agreements]
    if int8 and not check_on:
        lines.append("To see what 8 bits change on your own images, add --check-on=FOLDER.")
    return "\n".join(lines)
