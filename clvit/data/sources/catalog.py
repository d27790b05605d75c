"""Finds, prepares and reads tfds image-classification sets."""

import contextlib
import hashlib
import importlib.util
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.core import read_only_builder

from clvit.data.examples import Dataset, Examples, digest, with_seeded_test_split
from clvit.data.images import decoder
from clvit.data.sources import cifar, tfrecords
from clvit.errors import UserError, did_you_mean
from clvit.storage import files

log = logging.getLogger(__name__)


def load_named(name: str, decoding: decoder.Decoding) -> Dataset:
    """Reads a set from TFDS_DATA_DIR, which is never written, or else from clvit's cache."""
    with _quiet():
        folder = _find(name, os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
        if folder is None:
            folder = str(cifar.prepare(cifar.download())) if name == "cifar100" else _prepare(name)
    return load_prepared(folder, decoding)


def load_cifar_archive(archive: Path, decoding: decoder.Decoding) -> Dataset:
    """Reads CIFAR-100 from a local copy of its binary archive."""
    with _quiet():
        return load_prepared(str(cifar.prepare(archive)), decoding)


def load_prepared(folder: str, decoding: decoder.Decoding) -> Dataset:
    """Reads the prepared set whose `dataset_info.json` is in `folder`."""
    builder = tfds.builder_from_directory(folder)
    image_key, label_key = _feature_keys(builder.info)
    identity = f"{folder}\n{builder.info.as_json}".encode()
    stem = f"{builder.name}-{hashlib.sha256(identity).hexdigest()[:16]}"
    if not builder.info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        copy = files.build_once(
            files.cache_dir() / "data" / stem, lambda target: tfrecords.convert(folder, target)
        )
        builder = tfds.builder_from_directory(copy)

    # tfds's own decoder gets palette, CMYK and alpha images wrong without TensorFlow.
    decoders = {image_key: tfds.decode.SkipDecoding()}
    sources = {
        name: builder.as_data_source(name, decoders=decoders) for name in builder.info.splits
    }
    # Some sets, such as ImageNet, hide their test labels behind -1.
    labelled = [name for name, rows in sources.items() if len(rows) and rows[0][label_key] >= 0]

    def examples(split: str) -> Examples:
        rows = sources[split]

        def read(i: int) -> np.ndarray:
            name = f"record {i} of {split} in {folder}"
            return decoder.decode(io.BytesIO(rows[i][image_key]), decoding, name)

        index = _index(rows, image_key, label_key, f"{stem}-{split}")
        return Examples(read, index["label"], lambda i: index["digest"][i].tobytes())

    class_names = tuple(builder.info.features[label_key].names)
    if len(labelled) == 1:
        return with_seeded_test_split(examples(labelled[0]), class_names)
    test = next((name for name in ("test", "validation", "val") if name in labelled), None)
    if "train" not in labelled or test is None:
        raise UserError(
            f"{builder.name} has the labelled splits {labelled}. Choose a set with a single one, "
            "or with train and either test or validation."
        )
    return Dataset(class_names, examples("train"), examples(test))


def _index(rows: Any, image_key: str, label_key: str, stem: str) -> np.ndarray:
    """Returns each record's "label" and "digest"."""

    def build(path: Path) -> None:
        log.info("Indexing the labels of %s images. This happens once.", f"{len(rows):,}")
        entries = [(row[label_key], digest(row[image_key])) for row in rows]
        np.save(path, np.array(entries, [("label", np.int32), ("digest", "V16")]))

    return np.load(files.build_once(files.cache_dir() / "index" / f"{stem}.npy", build))


def _feature_keys(info: tfds.core.DatasetInfo) -> tuple[str, str]:
    features = info.features if isinstance(info.features, tfds.features.FeaturesDict) else {}
    for image, label in (info.supervised_keys or ("image", "label"), ("image", "label")):
        if (
            all(isinstance(key, str) and key in features for key in (image, label))
            and isinstance(features[image], tfds.features.Image)
            and isinstance(features[label], tfds.features.ClassLabel)
        ):
            return image, label
    raise UserError(
        f"{info.name} is not an image-classification set: it needs an Image and a ClassLabel "
        f"feature, and has {', '.join(features.keys())}. Choose another data.source."
    )


def _find(name: str, data_dir: str) -> str | None:
    try:
        return read_only_builder.builder_from_files(
            name, data_dir=epath.Path(data_dir).expanduser()
        ).data_dir
    except (tfds.core.DatasetNotFoundError, ValueError):
        return None


def _prepare(name: str) -> str:
    data_dir = files.cache_dir() / "tfds"
    if folder := _find(name, str(data_dir)):
        return folder
    try:
        builder = tfds.builder(name, data_dir=data_dir, file_format="array_record")
    except tfds.core.DatasetNotFoundError as error:
        known = ["digits", *tfds.list_builders(with_community_datasets=False)]
        raise UserError(
            f"data.source={name} is neither a path that exists nor a data set's name."
            + did_you_mean(name, known)
        ) from error
    except Exception as error:
        raise _failed_to_prepare(name, error) from error
    _feature_keys(builder.info)  # Refuse the wrong kind of set before downloading it.
    _refuse_without_archives(name, builder, data_dir / "downloads" / "manual")
    log.info("Preparing %s in %s. This happens once.", name, data_dir)
    try:
        with files.cache_lock(data_dir / builder.name):
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
    except Exception as error:  # Each builder is other people's code, and fails in its own way.
        raise _failed_to_prepare(name, error) from error
    return builder.data_dir


def _refuse_without_archives(name: str, builder: tfds.core.DatasetBuilder, folder: Path) -> None:
    """Names at once all that a set such as ImageNet needs. tfds would fail for each in turn."""
    if not (instructions := builder.MANUAL_DOWNLOAD_INSTRUCTIONS) or any(folder.glob("*")):
        return
    lines = [
        f"tfds cannot download {name}. The simplest way is a plain folder, with train/<class>/ "
        "and val/<class>/: --config.data.source=PATH.",
        "If tfds has prepared it elsewhere, set TFDS_DATA_DIR. To prepare it here:",
        f"  {' '.join(instructions.split()).replace('manual_dir', str(folder))}",
    ]
    if str(folder) not in lines[-1]:
        lines.append(f"  The files go in {folder}.")
    if importlib.util.find_spec("tensorflow") is None:
        lines.append("  It needs TensorFlow too. In clvit's checkout: pip install '.[tensorflow]'")
    raise UserError("\n".join(lines))


def _failed_to_prepare(name: str, error: Exception) -> UserError:
    if isinstance(error, ImportError) and "tensorflow" in str(error).lower():
        return UserError(
            f"Preparing {name} needs TensorFlow, though training on it does not.\n"
            "In clvit's checkout, run: pip install '.[tensorflow]'"
        )
    return UserError(
        f"tfds could not prepare {name}: {error}\n"
        "If it is prepared elsewhere, copy it here and set TFDS_DATA_DIR to its parent folder."
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps tfds's messages off stdout, and its progress bars out of log files."""
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()):
        yield
