"""Chooses the one reading of a folder that explains its class folders and all its label files.

If there is none, or more than one, it stops and gives the flag for each meaning.
"""

import dataclasses
import functools
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from clvit.data.labelled import Source, Split
from clvit.data.sources import label_files, names, rows, scans, sheets, splits
from clvit.data.sources.formats import folders, tables
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.rows import Ambiguous, Labels, NoLabels, Row
from clvit.errors import UserError


def read_file(path: Path, hints: Hints) -> Source:
    """Reads one table. In a list of nothing but paths, each image's folder names its class."""
    labels = tables.read(path, label_files.lookup_for(path.parent, hints), hints)
    paths = [row.image and row.image.origin for row in labels.rows]
    parents = {one.parent for one in paths if hasattr(one, "parent")}  # type: ignore[union-attr]
    if (
        not labels.by_image
        and len(parents) > 1
        and not any(names.is_generic(p.name) for p in parents)
    ):
        # SUN397 has airport/indoor and church/indoor beside abbey.
        top = min(str(parent).count("/") for parent in parents)
        found = [
            row._replace(label="/".join(row.image.name.split("/")[top:-1]))
            for row in labels.rows
            if row.image
        ]
        labels = Labels(path, f"{path}, with each image's folder as its class", found)
    beside = [p for one in parents for p in scans.children(one) if scans.is_named_as_image(p)]
    return rows.source_of(_counting_unlisted(labels, [] if labels.rows[0].split else beside))


def read_folder(root: Path, hints: Hints, known: Collection[str]) -> Source:
    """Reads a folder or an opened archive by its subfolders, by its label files, or by both."""
    whole = Lookup(root)
    find = functools.cache(lambda: label_files.find(whole, hints))

    def labeller(folder: Path) -> Split | None:
        labelled = (row for one in find().labels for row in one.rows if row.label)
        own = [row for row in labelled if row.image and row.image.name.startswith(f"{folder}/")]
        return rows.split_of(str(folder), own) if own else None

    if hints.layout not in ("auto", "table"):
        return _with_class_names(folders.read(root, hints, known, labeller), {})
    found = find()
    listed = any(one.by_image for one in found.labels)
    if listed and not (whole.images or found.many) and all(map(_is_shard, found.labels)):
        learned = (one for one in found.labels if one.rows[0].split in (None, names.TRAIN))
        if len(versions := sorted({str(one.path.parent) for one in learned})) > 1:
            raise Ambiguous(f"{names.listed(versions)} each hold a data set. Give one of them.")
        return _by_label_files(found, whole)
    by_folders, failure = None, None
    try:
        by_folders = None if hints.is_for_table else folders.read(root, hints, known, labeller)
    except UserError as error:
        failure = error
    if found.many:
        other = f"  {_choice(by_folders)}" if by_folders else failure
        is_possible = by_folders or isinstance(failure, Ambiguous)
        advice = f"\nOr ignore that file, and go by the folders:\n{other}" if is_possible else ""
        raise Ambiguous(f"{found.many[0]}{advice}")
    is_plain = any(_lies_beside_plain_folders(one, whole) for one in found.labels)
    if by_folders and not is_plain and (len(by_folders.train.classes) > 1 or not listed):
        return _reconciled(by_folders, found.labels, whole)
    if isinstance(failure, Ambiguous) and not is_plain:
        lists = names.few(one.path for one in found.labels)
        other = f"\n  --layout=table: use {lists}" if listed else ""
        note = f"\nA layout of folders ignores {lists}, and so any splits there." if lists else ""
        raise Ambiguous(f"{failure}{other}{note}")
    if not listed:  # A sidecar may show which tool made the folder.
        sidecars = {p.suffix: p for p in whole.files if not scans.is_named_as_image(p)}.values()
        foreign = filter(None, map(label_files.foreign, sidecars))
        no_table = NoLabels(
            f"{root} holds no table of labels. Give the table itself, which may be "
            f"{', '.join(sheets.SUFFIXES)}, and the images' folder with --images."
        )
        raise next(foreign, None) or next(iter(found.others), failure or no_table)
    return _by_label_files(found, whole)


def _by_label_files(found: label_files.Found, whole: Lookup) -> Source:
    """Reads the rows. Where a row has no split, its image's folder may give one."""
    kinds = functools.cache(splits.kinds)

    @functools.cache
    def split_folder(folder: Path) -> Path | None:
        if folder == whole.root or not Path(folder).is_relative_to(whole.root):
            return None
        is_split = names.split_of(folder.name) and folder in kinds(folder.parent)
        return folder if is_split else split_folder(folder.parent)

    above = {str(path): split_folder(path.parent) for path in whole.images}
    kind = {name: names.split_of(folder.name) for name, folder in above.items() if folder}
    labels = _merged(found.labels, whole.root, kind)
    used = {above.get(name) for name in labels.by_image}
    unused = sorted({one for one in above.values() if one and one not in used}, key=str)
    photos = (path for path in whole.images if not names.is_annotation(path.parent.name))
    images = [path for path in photos if above[str(path)] not in unused]
    source = rows.source_of(_counting_unlisted(labels, images))
    has_training_rows = any(row.split in (None, names.TRAIN) for row in labels.rows)
    for folder in unused:
        if names.split_of(folder.name) == names.TRAIN and not has_training_rows:
            raise next(
                iter(found.others), NoLabels(f"No table labels {folder}. {folders.EXPECTED}")
            )
        classes = {names.class_name(own.name): [own] for own in scans.branches(folder)}
        is_scored = not source.test and not set(classes).isdisjoint(source.train.classes)
        test = Split(str(folder), classes) if is_scored else source.test
        note = f"{folder} {'is for scoring' if is_scored else 'has no labels'}"
        source = dataclasses.replace(source, reading=f"{source.reading}; {note}", test=test)
    return _with_class_names(source, {})


def _reconciled(source: Source, found: Sequence[Labels], whole: Lookup) -> Source:
    """Checks that the label files agree with the class folders, and takes any splits from them."""
    if not found:
        return source
    class_of = {str(p): name for name, own in source.train.classes.items() for p in own}
    tested = {
        str(p): x for x, own in (source.test.classes if source.test else {}).items() for p in own
    }

    def label_of(image: str, known: dict[str, str]) -> str:
        places = (image.rsplit("/", depth)[0] for depth in range(1, image.count("/") + 1))
        return next((known[place] for place in places if place in known), "")

    pairs: set[tuple[str, str]] = set()
    splitting, every = [], class_of | tested
    for one in found:
        inside = [row for row in one.rows if row.image and label_of(row.image.name, class_of)]
        own = {(x, label_of(image, every)) for image, x in one.by_image.items()}
        pairs |= (own := {pair for pair in own if pair[1]})
        is_alike = len(own) == len({x for x, _ in own}) == len({y for _, y in own})
        has_splits = any(row.split for row in one.rows)
        outside = [image for image in one.by_image if not label_of(image, every)]
        is_for_scoring = all(any(map(names.split_of, whole.route(Path(x)))) for x in outside)
        is_selection = not (one.by_image or has_splits) and len(one.rows) < len(whole.images)
        if not is_alike or not is_for_scoring or is_selection:
            raise Ambiguous(
                f"{one.path} and the folders say different things about these images. Choose:\n"
                f"  {_choice(source)}\n"
                f"  --layout=table, or {shlex.quote(str(one.path))} as the source: use that file"
            )
        if inside and has_splits:
            unlabelled = [row._replace(label="") for row in inside]
            splitting.append(dataclasses.replace(one, rows=unlabelled))
    if all(row.split == names.TRAIN for one in splitting for row in one.rows):
        return _with_class_names(source, dict(pairs))
    images = [
        Row(scans.reference(p), label_of(str(p), class_of), place=p.name) for p in whole.images
    ]
    by_folders = Labels(whole.root, source.reading, [row for row in images if row.label])
    split = rows.source_of(_merged([by_folders, *splitting], whole.root, {}))
    warnings = (*source.warnings, *source.train.warnings, *split.warnings)
    return dataclasses.replace(split, test=source.test or split.test, warnings=warnings)


def _merged(found: Sequence[Labels], root: Path, by_folder: dict[str, str | None]) -> Labels:
    """Joins several files' rows. One file may give an image's label, and another its split."""
    said: dict[tuple[object, ...], tuple[object, Path]] = {}

    def note(key: tuple[object, ...], value: object, path: Path) -> None:
        if (first := said.setdefault(key, (value, path)))[0] != value and first[1] != path:
            raise Ambiguous(
                f"{first[1]} and {path} give different labels or splits. "
                "Give the one to use as the source, or move the other away."
            )

    split_of = dict(by_folder)
    for one in found:
        named = [(row.image.name, row) for row in one.rows if row.image]
        if not _is_shard(one) and (split := one.rows[0].split) in (None, names.TRAIN):
            images, kind = frozenset(image for image, _ in named), (split, bool(one.by_image))
            # DomainNet has a training list for each domain, and those share no image.
            for part in images if split else [one.path.parent]:
                note((part, kind), hash(images), one.path)
        for image, row in named:
            if row.label:
                note((image, "label"), row.label, one.path)
            if row.split:
                note((image, "split"), row.split == names.TRAIN, one.path)
                split_of[image] = row.split
    labelled = {image for one in found for image in one.by_image}
    merged = [
        row._replace(split=split_of.get(row.image.name)) if row.image and not row.split else row
        for one in found
        for row in one.rows
        if row.label or not row.image or row.image.name not in labelled
    ]
    reading = names.listed((one.reading for one in found), 3).replace(f", {root}", f"; {root}")
    return Labels(found[0].path if len(found) == 1 else root, reading, merged)


def _is_shard(labels: Labels) -> bool:
    return labels.path.suffix.lower() not in (*sheets.SUFFIXES[:-1], *sheets.LOOSE_SUFFIXES)


def _choice(source: Source) -> str:
    """Says how to ask for a reading by folders. --layout=classes may take a wrapper for a class."""
    is_inside = source.layout == "classes" and source.train.name != source.name
    inside = f", with {shlex.quote(source.train.name)} as the source" if is_inside else ""
    return f"--layout={source.layout}{inside}: the classes are {names.listed(source.train.classes)}"


def _lies_beside_plain_folders(labels: Labels, whole: Lookup) -> bool:
    """Whether a file labels images in folders such as images/, whose names can be no classes."""
    images, level = [*labels.by_image], labels.path.parent
    if not images or labels.path == whole.root:
        return False
    while level != whole.root and not all(image.startswith(f"{level}/") for image in images):
        level = level.parent
    tops = {"".join(Lookup(level).route(Path(image))[:1]) for image in images}
    is_split = level != whole.root and names.split_of(level.name)  # As Tiny-ImageNet's val/.
    return all(map(names.is_generic, tops)) and not is_split and not splits.by_name(level)


def _with_class_names(source: Source, new_names: dict[str, str]) -> Source:
    """Spells the test classes as the training classes. A table may write 0 for the folder 00000."""
    if not source.test:
        return source
    known = source.train.classes
    numbered = {names.loose(name): name for name in known if names.whole_number(name)}
    unknown = [name for name in source.test.classes if name not in known]
    spelled = {x: new_names.get(x) or numbered.get(names.loose(x), x) for x in unknown}
    return dataclasses.replace(source, test=rows.renamed(source.test, spelled))


def _counting_unlisted(labels: Labels, images: Sequence[Path]) -> Labels:
    listed = {row.image.name for row in labels.rows if row.image}
    if not (left := [path for path in images if str(path) not in listed]):
        return labels
    warning = f"{len(left):,} image(s) have no row in {labels.path}, such as {names.few(left)}."
    return dataclasses.replace(labels, warnings=(*labels.warnings, warning))
