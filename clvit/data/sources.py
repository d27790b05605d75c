"""Turns `data.source`, a name or a path, into a data set."""

from collections.abc import Collection

import numpy as np

from clvit import files
from clvit.data import folders, images, listings
from clvit.data.examples import Dataset, Examples, with_seeded_test_split
from clvit.errors import UserError


def load(
    source: str,
    decoding: images.Decoding,
    lists: tuple[str, str] = ("", ""),
    domains: bool = False,
    only: Collection[str] = (),
) -> Dataset:
    """Opens a data set without decoding its images, preparing it first if need be.

    A folder may be split by `lists` of its training and test files, or hold a folder for each of
    several `domains`. `only` names the classes that will be used, if those are known.
    """
    path = files.as_path(source)
    path = path if files.is_remote(path) else path.absolute()
    if any(lists) or domains:
        if not path.is_dir():
            raise UserError(
                f"data.source={source} does not exist as a folder. Set it to the images' root."
            )
        if any(lists):
            train, test = map(files.as_path, lists)
            return listings.load(path, train, test, decoding)
        return folders.load_domains(path, decoding)
    if path.is_dir() and not (path / "dataset_info.json").exists():
        return folders.load(path, decoding, only)
    if source == "digits":
        return _digits()
    if not path.exists() and (
        source.startswith(("/", ".", "~")) or source.endswith((".gz", "/")) or "://" in source
    ):
        raise UserError(f"data.source={source} does not exist. Set it to where the data is.")

    from clvit.data import catalog  # tfds takes seconds to import.

    if path.is_dir():
        return catalog.load_prepared(str(path), decoding)
    if path.exists():
        return catalog.load_cifar_archive(path, decoding)
    return catalog.load_named(source, decoding)


def _digits() -> Dataset:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships: 8x8, grey."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.round(digits.images * 255 / 16).astype(np.uint8)
    pixels = np.repeat(grey[..., None], 3, axis=-1)
    names = [str(name) for name in digits.target_names]
    return with_seeded_test_split(Examples(pixels.__getitem__, digits.target), names)
