"""Finds the files that label a folder's images, and those that name them but cannot be read."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from clvit.data.sources import archives, names, scans, sheets, splits
from clvit.data.sources.formats import numbered_lists, tables, unsupported, webdataset
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.rows import Ambiguous, Labels, NoLabels
from clvit.errors import UserError
from clvit.storage import files

# These files name images without labelling them. Kaggle's sample submission has made-up labels.
_NOT_LABELS = re.compile(
    r"^~\$|licen[cs]e|readme|attribution|credits|copyright|checksum|md5|sha\d|submission|"
    r"(\b|_)b?box(es)?(\b|_)|landmarks|keypoints|\.log$|\.html?$|\.md$|\.py$|\.ipynb$"
)
_MOST_ALIKE = 20  # More files of a kind in one folder are sidecars, or images with no extension.


@dataclasses.dataclass
class Found:
    """The usable `labels`, and the problems of files that name `many` images and of `others`."""

    labels: list[Labels]
    many: list[UserError] = dataclasses.field(default_factory=list)
    others: list[UserError] = dataclasses.field(default_factory=list)


def lookup_for(folder: Path, hints: Hints) -> Lookup:
    """Returns where to look for the images of a table in `folder`."""
    if not hints.images:
        return Lookup(folder.parent if names.is_for_lists(folder.name) else folder)
    given = files.as_path(hints.images)
    for root in (given, folder / hints.images):
        if (root := archives.enter(root, hints.encoding)).is_dir():
            return Lookup(root)
    raise UserError(f"{given} is not a folder or an archive. --images says where the images are.")


def find(whole: Lookup, hints: Hints) -> Found:
    """Reads every file under the root that could hold labels."""
    found = Found([*numbered_lists.read(whole, hints), *webdataset.read(whole, hints)])
    used = {path for one in found.labels for path in (one.path, *one.others)}
    kinds = functools.cache(splits.kinds)

    @functools.cache
    def lookup_at(folder: Path) -> Lookup:
        """A table's images lie under its own folder, or else under the nearest one above."""
        if hints.images:
            return lookup_for(whole.root, hints) if folder == whole.root else lookup_at(whole.root)
        if folder == whole.root:
            return whole
        has_images = not names.is_for_lists(folder.name) and scans.holds_images(folder)
        return Lookup(folder) if has_images else lookup_at(folder.parent)

    def split_at(folder: Path) -> str | None:
        if folder == whole.root:
            return None
        own = names.split_of(folder.name)
        is_split = own and (not whole.images or kinds(folder.parent).get(folder))
        return own if is_split else split_at(folder.parent)

    failed = {}
    for path in (path for path in _candidates(whole) if path not in used):
        lookup, is_table = lookup_at(path.parent), path.suffix.lower() in sheets.SUFFIXES
        start, split = _start(path), split_at(path.parent)
        is_many = _names_many(path, start, lookup)
        try:
            if problem := unsupported.problem(path, start):
                is_many |= bool(re.search(r"(label|split|list|anno).*\.(mat|xls|ods)$", path.name))
                raise problem
            if is_many or is_table:
                found.labels.append(_table(path, lookup, hints, split))
        except (NoLabels, Ambiguous) as error:
            is_needed = path.suffix == ".parquet" and not whole.images
            failed[path] = error, is_many or is_needed
    stems = {(one.path.parent, one.path.stem) for one in found.labels}
    for path, (failure, is_many) in failed.items():
        if (path.parent, path.stem) not in stems:  # Food-101 repeats train.txt as train.json.
            (found.many if is_many else found.others).append(failure)
    return found


def foreign(path: Path) -> UserError | None:
    """Returns the error for a file in a format that clvit knows but does not read."""
    return unsupported.problem(path, _start(path))


def _table(path: Path, lookup: Lookup, hints: Hints, split: str | None) -> Labels:
    """Reads a table. A list of one split's images beside it need not have the given columns."""
    try:
        return tables.read(path, lookup, hints, split)
    except NoLabels:
        if hints.is_for_table:
            with contextlib.suppress(NoLabels):
                listed = tables.read(path, lookup, Hints(encoding=hints.encoding), split)
                if not listed.by_image:
                    return listed
        raise


def _candidates(whole: Lookup) -> Iterator[Path]:
    """Yields the files that are neither images, nor one image's sidecar, nor plainly no labels."""
    others = [path for path in whole.files if not scans.is_named_as_image(path)]
    alike = collections.Counter((p.parent, p.suffix) for p in others if p.suffix in ("", ".mat"))
    for path in others:
        is_sidecar = path.suffix.lower() not in sheets.SUFFIXES and not names.split_of(path.stem)
        if not (
            _NOT_LABELS.search(path.name.lower())
            or archives.is_named_as_archive(path)
            or (is_sidecar and names.loose(path.stem) in whole.index)
            or alike[path.parent, path.suffix] > _MOST_ALIKE
        ):
            yield path


def _start(path: Path) -> str:
    """Returns enough of a file to search it for names, whatever its encoding."""
    with contextlib.suppress(OSError, UserError):
        if path.suffix.lower() == ".xlsx":
            found = (row for one in sheets.read(path, "") for row in [*one.rows.values()][:2000])
            return "\n".join(map("\t".join, found))
        with path.open("rb") as file:
            start = file.read(2**18)
        is_text = b"\0" not in start or start[:2] in (b"\xff\xfe", b"\xfe\xff")
        return start.replace(b"\0", b"").decode(errors="replace") if is_text else ""
    return ""


def _names_many(path: Path, start: str, lookup: Lookup) -> bool:
    """Whether a text names a tenth of the images, or a hundred of them."""
    start = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), start)  # JSON's.
    cells = {cell.strip() for cell in re.split(r"""[\t\r\n,;|"'<>=]""", start)}
    cells |= {word.strip(":") for cell in cells for word in cell.split()} | {*map(unquote, cells)}
    named, numbers = set(), {*re.findall(r"""(?:^|[\r\n"])(\d+)\b(?!\.)""", start)}
    for cell in cells:
        name = re.sub(r"^(.*[/\\])?([0-9a-f]{8}-(?=.*\.))?", "", cell)
        is_garbled = "\ufffd" in name and scans.is_named_as_image(Path(name))
        if not names.whole_number(cell) and (is_garbled or names.loose(name) in lookup.index):
            named.add(cell)
    # A few bare numbers are more likely the ids of classes than of images.
    numbers = {number for number in numbers if len(lookup.index.get(names.loose(number), ())) == 1}
    if names.split_of(path.stem) or len(numbers) > min(1000, len(lookup.images) / 2):
        named |= numbers
    least = 1 if names.split_of(path.stem) else max(2, min(100, len(lookup.images) / 10))
    return len(named) >= least
