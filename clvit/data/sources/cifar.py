"""Fetches CIFAR-100 and prepares it as a tfds data set. tfds's own builder needs TensorFlow."""

import hashlib
import http.client
import io
import logging
import shutil
import tarfile
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import UInt8
from PIL import Image
from tqdm import tqdm

from clvit.errors import UserError
from clvit.storage import files

log = logging.getLogger(__name__)

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
SHA256 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
_RECORD_BYTES = 2 + 3 * 32 * 32  # The coarse label, the fine label, then three colour planes.
_Records = UInt8[np.ndarray, "examples bytes"]


def download() -> Path:
    """Returns the official archive's path in the cache, fetching and verifying it on first use."""
    archive = files.cache_dir() / "downloads" / "cifar-100-binary.tar.gz"
    advice = (
        f"Run again, or fetch {URL} elsewhere and put it at\n  {archive}\n"
        "or pass --config.data.source=PATH_OF_THE_ARCHIVE."
    )

    def fetch(path: Path) -> None:
        log.info("Downloading %s", URL)
        try:
            with (
                urllib.request.urlopen(URL, timeout=30) as response,
                tqdm.wrapattr(response, "read", response.length, disable=None) as counted,
                path.open("wb") as file,
            ):
                shutil.copyfileobj(counted, file)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"Could not download CIFAR-100: {error}.\n{advice}") from error
        if _sha256(path) != SHA256:
            raise UserError(
                "The CIFAR-100 download was cut short or damaged: "
                f"its {path.stat().st_size:,} bytes have the wrong checksum.\n{advice}"
            )

    return files.build_once(archive, fetch)


def prepare(archive: Path) -> Path:
    """Returns the folder of the tfds data set made from `archive`, making it on first use."""

    def build(path: Path) -> None:
        class_names, splits = _read_archive(archive)
        log.info("Preparing CIFAR-100 from %s. This happens once.", archive)
        builder = _Builder(class_names, splits, data_dir=path.with_name("work"))
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
        Path(builder.data_dir).rename(path)

    return files.build_once(files.cache_dir() / "data" / f"cifar100-{_sha256(archive)[:16]}", build)


class _Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    name = "cifar100"
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, class_names: list[str], splits: dict[str, _Records], data_dir: Path):
        self._class_names, self._splits = class_names, splits
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(32, 32, 3)),
            "label": tfds.features.ClassLabel(names=self._class_names),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="CIFAR-100 (Krizhevsky, 2009).",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {name: self._generate_examples(records) for name, records in self._splits.items()}

    def _generate_examples(self, records: _Records) -> Iterator[tuple[int, dict[str, Any]]]:
        for key, record in enumerate(records):
            png = io.BytesIO()
            pixels = record[2:].reshape(3, 32, 32).transpose(1, 2, 0)
            Image.fromarray(pixels).save(png, "png", compress_level=0)
            yield key, {"image": png.getvalue(), "label": int(record[1])}


def _read_archive(archive: Path) -> tuple[list[str], dict[str, _Records]]:
    def refuse(reason: object) -> UserError:
        return UserError(
            f"{archive} is not CIFAR-100's binary archive: {reason}.\nReplace it with {URL}"
        )

    wanted = ("fine_label_names.txt", "train.bin", "test.bin")
    content = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if (name := Path(member.name).name) in wanted and (file := tar.extractfile(member)):
                    content[name] = file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise refuse("it is cut short, or no tar file") from error
    if missing := [name for name in wanted if name not in content]:
        raise refuse(f"it lacks {', '.join(missing)}")
    class_names = content["fine_label_names.txt"].decode(errors="replace").split()
    if len(set(class_names)) != 100:
        raise refuse(f"it names {len(set(class_names))} classes")
    splits = {}
    for split in ("train", "test"):
        data = np.frombuffer(content[f"{split}.bin"], np.uint8)
        if not data.size or data.size % _RECORD_BYTES:
            raise refuse(f"{split}.bin does not hold whole records of {_RECORD_BYTES} bytes")
        splits[split] = data.reshape(-1, _RECORD_BYTES)
        if splits[split][:, 1].max() >= 100:
            raise refuse(f"{split}.bin has labels above 99")
    return class_names, splits


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
