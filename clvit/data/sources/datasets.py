"""Turns `data.source`, a name or a path, into a data set."""

import dataclasses
import logging
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from clvit.data import image_summary
from clvit.data.examples import Dataset, Examples, with_seeded_test_split
from clvit.data.images import decoder, pixel_ranges
from clvit.data.labelled import Classes, Source, Split, as_examples
from clvit.data.sources import archives, listings, names, reader, rows, scan_cache
from clvit.data.sources.hints import Hints
from clvit.errors import UserError
from clvit.storage import files

log = logging.getLogger(__name__)

_NO_HINTS = Hints()
_CIFAR_FILES = {"train.bin", "test.bin", "fine_label_names.txt", "coarse_label_names.txt"}
# A run takes the reader's flags as config keys.
_KEYS = {
    flag: f"--config.data.{flag.replace('-', '_')}"
    for flag in ("layout", "images", "path-column", "label-column", "encoding")
}


def load(
    source: str,
    decoding: decoder.Decoding,
    lists: tuple[str, str] = ("", ""),
    hints: Hints = _NO_HINTS,
    only: Collection[str] = (),
) -> Dataset:
    """Opens a data set without keeping its images, preparing it first if need be.

    A folder or an archive may be split by `lists` of its training and test files. `only` names the
    classes that will be used, if those are known.
    """
    if decoding.pixel_range == pixel_ranges.AUTO:  # A run is all in its config, so nothing settles.
        decoding = dataclasses.replace(decoding, pixel_range=pixel_ranges.BY_TYPE)
    path = files.as_path(source)
    path = path if files.is_remote(path) else path.absolute()
    is_cifar = not _CIFAR_FILES.isdisjoint(archives.first_names(path))
    place = path if is_cifar else archives.enter(path, hints.encoding)
    if (any(lists) or hints.layout == "domains") and not place.is_dir():
        raise UserError(
            f"data.source={source} does not exist as a folder. Set it to the images' root."
        )
    try:
        if any(lists):
            archives.refuse_legacy_names(place)
            train, test = archives.enter_all(map(files.as_path, lists), hints.encoding)
            return listings.load(place, train, test, hints, decoding)
        if place.exists() and not is_cifar and not _is_prepared(place):
            return _dataset(reader.source_at(place, hints), decoding, only)
    except (rows.Ambiguous, rows.NoLabels) as error:
        keys = re.sub(r"--([a-z-]+)", lambda flag: _KEYS.get(flag[1], flag[0]), str(error))
        raise UserError(keys) from error
    if source == "digits":
        return _digits()
    is_path = source.startswith(("/", ".", "~")) or source.endswith((".gz", "/")) or "://" in source
    if not path.exists() and (is_path or reader.is_named_as_source(path)):
        raise UserError(f"data.source={source} does not exist. Set it to where the data is.")

    from clvit.data.sources import catalog  # tfds takes seconds to import.

    if path.is_dir():
        return catalog.load_prepared(str(path), decoding)
    if path.exists():
        return catalog.load_cifar_archive(path, decoding)
    return catalog.load_named(source, decoding)


def _is_prepared(path: Path) -> bool:
    """Whether tfds has written the folder."""
    return not archives.is_member(path) and path.is_dir() and (path / "dataset_info.json").exists()


def _dataset(source: Source, decoding: decoder.Decoding, only: Collection[str]) -> Dataset:
    """Reads the source's images, and makes a test split if it has none."""
    reader.announce(source)
    for name, other in names.twins(sorted(source.train.classes), ()).items():
        log.warning("%r and %r are two classes. If they are one, spell them alike.", other, name)
    train = _listed(source.train, only)
    order, decoding = tuple(train), image_summary.checked_for_run(train, decoding)
    if not source.test:
        return with_seeded_test_split(as_examples(train, order, decoding), order)
    test = _listed(source.test, only, for_scoring=True)
    if unknown := sorted(set(test) - set(train)):
        raise UserError(
            f"{source.test.name} has classes that {source.train.name} lacks: "
            f"{names.listed(unknown, 20)}. Give each the same name in both."
        )
    return Dataset(order, *(as_examples(split, order, decoding) for split in (train, test)))


def _listed(split: Split, only: Collection[str], for_scoring: bool = False) -> Classes:
    stamps = scan_cache.read(split.name)
    listing = reader.list_images(split, only, for_scoring, stamps)
    scan_cache.write(split.name, stamps, (one for own in listing.classes.values() for one in own))
    if listing.skipped:
        log.warning("%d file(s) were skipped.", listing.skipped)
    return listing.classes


def _digits() -> Dataset:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships: 8x8, grey."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.round(digits.images * 255 / 16).astype(np.uint8)
    pixels = np.repeat(grey[..., None], 3, axis=-1)
    order = [str(name) for name in digits.target_names]
    return with_seeded_test_split(Examples(pixels.__getitem__, digits.target), order)
