"""Runs an ONNX export as its README does, from image files, and holds it to `predict`."""

import dataclasses
import io
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_images

from clvit.classifier import agreement, image_files
from clvit.classifier.agreement import Agreement, Answer
from clvit.classifier.predictor import Predictor
from clvit.data.examples import Pixels
from clvit.data.images import decoder, pixel_ranges
from clvit.errors import UserError
from clvit.inference.graphs.sessions import Session
from clvit.inference.runtime import Embedding

_CROPS = ((0, 0, 427, 427), (250, 50, 600, 400), (100, 0, 640, 300), (200, 150, 450, 427))
_SIZES = ((640, 427), (333, 500), (1024, 768), (75, 100))
_ANSWERS = ["probabilities", "novelty"]
_PLEASE_REPORT = "This is a fault in clvit. Please report it, and export without --format for now."


@dataclasses.dataclass(frozen=True)
class Checker:
    """Holds the references, so that several graphs can be compared with them.

    Attributes:
        predictor: The model, in float32.
        read_image: The function of that name in the export's decoder.
        samples: Sample files of several kinds, each with its embedding by JAX. They belong to no
            class, so their labels are often near ties, and only their probabilities are judged.
    """

    predictor: Predictor
    read_image: Callable[[bytes], Pixels]
    samples: list[tuple[bytes, Embedding]]

    @classmethod
    def of(cls, predictor: Predictor, decoder_source: bytes) -> "Checker":
        """Embeds the samples, and raises unless `decoder_source` reads them as clvit does."""
        if predictor.backbone.precision != "float32":
            exact = dataclasses.replace(predictor.backbone, precision="float32")
            predictor = dataclasses.replace(predictor, backbone=exact)
        backbone = predictor.backbone
        shipped: dict[str, Any] = {}
        exec(decoder_source, shipped)
        files = sample_files(pixel_ranges.parse(backbone.decoding.pixel_range))
        for content in files:
            expected = decoder.read(content, backbone.decoding)
            if not np.array_equal(shipped["read_image"](content), expected):
                raise UserError(
                    "The export's decoder does not read the sample files as clvit does, so nothing "
                    f"was written.\n{_PLEASE_REPORT}"
                )
        samples = [*backbone.stream_by_jax(files, backbone.pixels)]
        return cls(predictor, shipped["read_image"], samples)

    def require_exact(self, session: Session) -> None:
        """Raises unless a float32 graph computes what JAX does, where no resizing is needed."""
        backbone, (content, _) = self.predictor.backbone, self.samples[0]
        picture = Image.open(io.BytesIO(content))
        square = np.asarray(picture.resize((backbone.transform.size,) * 2))
        ((_, embedding),) = backbone.stream_by_jax([square], backbone.pixels)
        found = self._compared("At the model's size", session, [(square, embedding)])
        _require(found.is_exact, "The ONNX graph", found, _PLEASE_REPORT)

    def in_float32(self, session: Session, paths: Sequence[Path]) -> list[Agreement]:
        """Compares on the samples and on the images at `paths`, and raises if either differ."""
        sampled, own = self._on_samples(session), self._on_files(session, paths)
        _require(sampled.is_close, "The export", sampled, _PLEASE_REPORT)
        for found in own:
            _require(found.is_close and found.keeps_labels, "The export", found, _PLEASE_REPORT)
        return [sampled, *own]

    def in_8_bits(self, session: Session, paths: Sequence[Path]) -> list[Agreement]:
        """Does the same for an 8-bit graph. Enough images at `paths` take the samples' place."""
        what, fix = "In 8 bits, the export", "Export it without --int8"
        for found in (agreements := self._on_files(session, paths)):
            _require(found.is_close and found.keeps_labels, what, found, f"{fix}.")
            if found.images >= len(self.samples):
                return agreements
        found = self._on_samples(session)
        fix += f", or have it judged on {len(self.samples)} or more of your images with --check-on."
        _require(found.is_close, what, found, fix)
        return [found, *agreements]

    def _on_samples(self, session: Session) -> Agreement:
        pairs = ((self.read_image(content), row) for content, row in self.samples)
        return self._compared("Sample photographs", session, pairs)

    def _on_files(self, session: Session, paths: Sequence[Path]) -> list[Agreement]:
        if not paths:
            return []
        embedded = image_files.embeddings(self.predictor, paths)
        pairs = ((self._decoded(path), row) for path, row in embedded)
        return [self._compared("Your images", session, pairs)]

    def _decoded(self, path: Path) -> Pixels:
        try:
            with path.open("rb") as file:
                return self.read_image(file.read())
        except Exception as error:  # Each format's decoder fails in its own way.
            raise UserError(
                f"The export's decoder cannot read {path}, so nothing was written: {error}\n"
                f"{_PLEASE_REPORT}"
            ) from error

    def _compared(
        self, name: str, session: Session, pairs: Iterable[tuple[Pixels, Embedding]]
    ) -> Agreement:
        def exported(pixels: Pixels) -> Answer:
            (probabilities,), (novelty,) = session.run(_ANSWERS, {"image": pixels[None]})
            return Answer(probabilities, novelty)

        answers = ((self.predictor.answer(row), exported(pixels)) for pixels, row in pairs)
        return agreement.compare(name, answers)


def sample_files(pixel_range: pixel_ranges.Range | None) -> list[bytes]:
    """Returns crops of scikit-learn's two photographs, since a model keeps no images to check on.

    Half are plain JPEG files. The others are turned by EXIF, transparent, deep, and in a palette.
    """
    photographs = map(Image.fromarray, load_sample_images().images)
    crops = [one.crop(box) for one, box in itertools.product(photographs, _CROPS)]
    *plain, turned, clear, deep, few = map(Image.Image.resize, crops, itertools.cycle(_SIZES))
    (sideways := Image.Exif())[ExifTags.Base.Orientation] = 6
    clear.putalpha(Image.radial_gradient("L").resize(clear.size).point(lambda level: 255 - level))
    low, high = pixel_range or (0, 65535)
    values = low + np.asarray(deep.convert("L")) / 255 * (high - low)
    fits_png = 0 <= low < low + 255 <= high <= 65535
    deep = Image.fromarray(values.astype(np.uint16 if fits_png else np.float32))
    return [
        *(_saved(one, "JPEG") for one in plain),
        _saved(turned.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=sideways),
        _saved(clear, "PNG", compress_level=1),
        _saved(deep, "PNG" if fits_png else "TIFF", compress_level=1),
        _saved(few.quantize(), "GIF"),
    ]


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _require(holds: bool, what: str, found: Agreement, fix: str) -> None:
    if not holds:
        raise UserError(
            f"{what} does not answer as the model does, so nothing was written.\n{found}\n{fix}"
        )
