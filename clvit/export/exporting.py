"""Chooses the kind of export, holds what both kinds share, and says what was written."""

import importlib.resources
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clvit.errors import UserError
from clvit.storage import files

if TYPE_CHECKING:  # The command line reads `FORMATS` before it imports anything slow.
    from clvit.classifier.predictor import Predictor

WEIGHTS, GRAPH = "model.safetensors", "model.onnx"
CLASSES, DECODER = "classes.json", "decode.py"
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
        return _as_safetensors(predictor, out)
    return _as_onnx(predictor, out, int8, check_on)


def require_free(out: Path, name: str) -> None:
    """Raises if `out` holds a model in any form but the file `name`, which an export replaces."""
    from clvit.storage import workdir

    if workdir.has_save(out):
        raise UserError(f"{out} holds a model or a run. Choose another --out.")
    other = GRAPH if name == WEIGHTS else WEIGHTS
    with files.reading(out):
        if (out / other).exists():
            raise UserError(
                f"{out} holds {other}, and one folder holds one model. Choose another --out, or "
                "delete the export that is there."
            )


def decoder(predictor: "Predictor") -> bytes:
    """Returns the text of `DECODER`, with this model's settings."""
    transform, decoding = predictor.backbone.transform, predictor.backbone.decoding
    settings = {
        "short_side": decoding.short_side,
        "pixel_range": decoding.pixel_range,
        "colour_profiles": decoding.colour_profiles,
        "background": decoding.background,
        "size": transform.size,
        "crop": transform.eval_crop,
        "stretch": transform.eval_stretch,
    }
    source = (
        importlib.resources.files(__package__).joinpath("standalone_decoder.py").read_text("utf-8")
    )
    lines = "".join(f'    "{name}": {value!r},\n' for name, value in settings.items())
    start = "SETTINGS: dict[str, Any] = {"
    return source.replace(start, f"{start}\n{lines}", 1).encode()


def _as_safetensors(predictor: "Predictor", out: Path) -> str:
    from clvit.export import safetensors_export

    return f"Wrote {', '.join(safetensors_export.write(predictor, out))} to {out}."


def _as_onnx(predictor: "Predictor", out: Path, int8: bool, check_on: Sequence[Path]) -> str:
    from clvit.export import onnx_export

    megabytes, agreements = onnx_export.write(predictor, out, int8, check_on)
    written = f"{GRAPH} ({megabytes:.1f} MB), {CLASSES}, {DECODER} and README.md"
    lines = [f"Wrote {written} to {out}. Beside predict:"]
    lines += [f"  {agreement}" for agreement in agreements]
    if int8 and not check_on:
        lines.append("To see what 8 bits change on your own images, add --check-on=FOLDER.")
    return "\n".join(lines)
