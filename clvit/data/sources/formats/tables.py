"""Reads a table or a list with a row for each image, which gives its class, its split or both."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from clvit.data.labelled import ImageRef
from clvit.data.sources import archives, columns, names, rows, scans, sheets
from clvit.data.sources.formats import label_studio, parquet, reviewed
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.rows import Ambiguous, Labels, NoLabels, Row


def read(path: Path, lookup: Lookup, hints: Hints, split: str | None = None) -> Labels:
    """Returns the table's rows. They are in `split`, unless the table itself says otherwise."""
    usable, problems = {}, []
    for sheet in parquet.read(path, hints) or sheets.read(path, hints.encoding):
        if saved := reviewed.read(path, sheet, lookup, hints):
            return saved
        sheet = label_studio.as_table(sheet, lookup, hints) or sheet
        try:
            own = names.split_of(sheet.title) or names.split_among(split or "", path.stem)
            usable[sheet.title] = _read_sheet(path, sheet, lookup, hints, own)
        except (NoLabels, Ambiguous) as problem:
            problems.append(problem)
    if not usable or any(isinstance(problem, Ambiguous) for problem in problems):
        raise min(problems, key=lambda problem: isinstance(problem, NoLabels))
    usable = {title: one for title, one in usable.items() if one.by_image} or usable
    learned = {t: o for t, o in usable.items() if names.split_of(t) in (None, names.TRAIN)}
    first = next(iter((learned or usable).values()))
    if any(other.by_image != first.by_image for other in learned.values()):
        raise Ambiguous(
            f"{path} has labels on the sheets {names.listed(learned)}. Put all rows on one sheet, "
            "or name the sheets train and test."
        )
    scored = [one for title, one in usable.items() if title not in learned and one is not first]
    return dataclasses.replace(first, rows=[row for one in (first, *scored) for row in one.rows])


def _read_sheet(
    path: Path, sheet: sheets.Sheet, lookup: Lookup, hints: Hints, split: str | None
) -> Labels:
    if sheet.embedded:  # The sheet's title is then the column that holds the images.
        hints = dataclasses.replace(hints, layout="table", path_column=sheet.title)
    table = columns.table_of(path, sheet, lookup, hints)
    image = columns.path_column(table, lookup, hints)
    given = [table.place(name) for name in (hints.label_column, hints.group_column) if name]
    if hints.label_column and image == given[0]:
        raise Ambiguous(f"{path}: {hints.label_column} cannot be the labels' column too.")
    splits = columns.split_column(table, [image, *given])
    places, cells = columns.labels(table, [image, splits, *given], hints), table.column(image)
    reading = f"{path}, with images in the column {table.title(image)} and "
    if len(places) == 1:
        columns.refuse_tag_lists(table, places[0], bool(hints.label_column))
        labels = [[label] for label in rows.class_names(table.column(places[0]))]
        reading += f"labels in the column {table.title(places[0])}"
    else:
        marked = columns.marked(table, places) if places else [[]] * len(cells)
        labels = [
            [names.class_name(x) for x in own if not names.means_unlabelled(x)] for own in marked
        ]
        reading += "a column for each class" if places else "no labels"
    in_split = [split] * len(cells)
    if splits is not None:
        in_split = [names.split_of(cell) or "" for cell in table.column(splits)]
        reading += f", split by the column {table.title(splits)}"
    groups = table.column(given[-1]) if hints.group_column else [""] * len(cells)
    images = [*map(sheet.embedded.get, cells)] if sheet.embedded else None
    images = images or _find(table, cells, in_split, lookup)
    fields = zip(images, labels, in_split, groups, table.rows, cells, strict=True)
    found = [
        Row(image, label, own_split, group, f"{number} ({cell})")
        for image, own, own_split, group, number, cell in fields
        for label in own or [""]
    ]
    return Labels(path, reading, found)


def _find(
    table: columns.Table, cells: Sequence[str], splits: Sequence[str | None], lookup: Lookup
) -> list[ImageRef | None]:
    """Returns the image that each cell names, if it exists."""
    found = [lookup.like(cell) if cell else [] for cell in cells]
    if unclear := [k for k, paths in enumerate(found) if paths[1:]][:1]:
        # Kaggle numbers the images of train/ and of test/ alike. Only a row's own split counts
        # then, so that an image that is missing there is not replaced by its namesake.
        own = [
            [p for p in paths if (split or names.TRAIN) in map(names.split_of, lookup.route(p))]
            for paths, split in zip(found, splits, strict=True)
        ]
        if not own[k := unclear[0]] or any(paths[1:] for paths in own):
            raise Ambiguous(
                f"{table.path}, row {[*table.rows][k]}: {cells[k]} could be "
                f"{' or '.join(map(str, found[k][:3]))}. "
                "Give the right folder with --images, or whole paths in the table."
            )
        found = own
    if missing := [k for k, paths in enumerate(found) if not paths]:
        archives.refuse_legacy_names(lookup.root)
        folders, present = {paths[0].parent for paths in found if paths}, len(cells) - len(missing)
        beside = sum(scans.is_named_as_image(p) for one in folders for p in scans.children(one))
        # A table may list more than was downloaded. If it also lacks most images, it is another's.
        if 2 * present < min(len(cells), beside) or not present:
            raise NoLabels(
                f"{len(missing):,} of the {len(cells):,} images in {table.path} are not under "
                f"{lookup.root}, such as {cells[missing[0]]!r} in row {[*table.rows][missing[0]]}. "
                "Give their folder or archive with --images."
            )
    return [scans.reference(paths[0]) if paths else None for paths in found]
