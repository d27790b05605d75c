"""What both kinds of export share: the names of their files, and the decoder."""

import importlib.resources
from pathlib import Path

from clvit.classifier.predictor import Predictor
from clvit.errors import UserError
from clvit.storage import files, workdir

WEIGHTS, GRAPH = "model.safetensors", "model.onnx"
CLASSES, DECODER = "classes.json", "decode.py"


def require_free(out: Path, name: str) -> None:
    """Raises if `out` holds a model in any form but the file `name`, which an export replaces."""
    if workdir.has_save(out):
        raise UserError(f"{out} holds a model or a run. Choose another --out.")
    other = GRAPH if name == WEIGHTS else WEIGHTS
    with files.reading(out):
        if (out / other).exists():
            raise UserError(
                f"{out} holds {other}, and one folder holds one model. Choose another --out, or "
                "delete the export that is there."
            )


def decoder(predictor: Predictor) -> bytes:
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
