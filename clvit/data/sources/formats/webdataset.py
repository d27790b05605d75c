"""Reads WebDataset shards, in which 001.cls or 001.json holds the label of 001.jpg."""

import contextlib
import json
from pathlib import Path

from clvit.data.sources import archives, names, rows, scans
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup


def read(lookup: Lookup, hints: Hints) -> list[rows.Labels]:
    """Returns the labels of the shard that `lookup` searches, or of each shard in that folder."""
    packed = [*filter(archives.is_named_as_archive, lookup.files)]
    shards = [
        Lookup(archives.enter(path, hints.encoding))
        for path in packed
        if len(lookup.images) < len(packed)  # A preview may lie beside the shards.
        and any(name.endswith((".cls", ".json")) for name in archives.first_names(path))
    ]
    found = (_shard(one, hints, lookup.route(one.root)) for one in shards or [lookup])
    return [labels for labels in found if labels.by_image]


def _shard(lookup: Lookup, hints: Hints, above: list[str]) -> rows.Labels:
    # In class folders, a JSON file beside an image is a camera's or an editor's.
    is_flat = archives.is_root(lookup.root) and len({*(p.parent for p in lookup.images)}) == 1
    suffixes = (".json", ".cls") if is_flat else (".cls",)
    sidecars = {_key(p): p for suffix in suffixes for p in lookup.files if p.name.endswith(suffix)}
    images = lookup.images if sidecars else []
    fields = [_fields(sidecars.get(_key(path))) for path in images]
    keys = [hints.label_column] if hints.label_column else ["cls", "label", "class"]
    labels = rows.class_names([next((own[k] for k in keys if k in own), "") for own in fields])
    if lists := [label for label in labels if label.startswith("[")]:
        raise rows.Ambiguous(f"{lookup.root} has several labels, {lists[0]}. {rows.ONE_LABEL}")
    split = names.split_among(*above, lookup.root.name) if archives.is_root(lookup.root) else None
    found = [
        rows.Row(scans.reference(path), label, split, own.get(hints.group_column, ""), path.name)
        for path, label, own in zip(images, labels, fields, strict=True)
    ]
    return rows.Labels(lookup.root, f"{lookup.root} as a WebDataset shard", found)


def _key(path: Path) -> str:
    return str(path).removesuffix(path.name) + path.name.partition(".")[0]


def _fields(path: Path | None) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Its image then has no label.
        content = path.read_bytes().decode() if path else ""
        found = json.loads(content) if path and path.suffix == ".json" else {"cls": content}
        return {key: str(value).strip() for key, value in found.items() if value is not None}
    return {}
