"""Reads a Parquet file, in which Hugging Face stores a data set's images and its class names."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clvit.data.labelled import ImageRef
from clvit.data.sources import sheets
from clvit.data.sources.hints import Hints
from clvit.data.sources.rows import Ambiguous
from clvit.data.spool import Spool


def read(path: Path, hints: Hints) -> list[sheets.Sheet] | None:
    """Returns the file as a sheet. It has no random access, so its images are copied out."""
    if path.suffix.lower() != ".parquet":
        return None
    from pyarrow import ArrowException, parquet  # It is slow to import.

    copy, embedded, image_columns = Spool(), {}, set()

    def cell(value: Any, column: str, number: int, class_names: list[str] | None) -> Any:
        if isinstance(value, dict) and "bytes" in value:
            value = value["bytes"] or value.get("path")
        if isinstance(value, bytes):
            if hints.path_column not in ("", column):
                return None
            image_columns.add(column)
            origin = functools.partial(copy.read, copy.write(value), len(value))
            embedded[name := f"{column} {number}"] = ImageRef(f"{path}#{number:07}", origin)
            return name
        if isinstance(value, int) and (class_names or (value == -1 and embedded)):
            return class_names[value] if class_names and value >= 0 else None  # -1 hides a label.
        return value

    def records(file: Any) -> Iterator[tuple[int, list[Any]]]:
        about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features") or {}
        known = {k: own.get("names") for k, own in features.items() if isinstance(own, dict)}
        yield 0, file.schema_arrow.names
        found = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
        for number, row in enumerate(found, start=1):
            yield number, [cell(value, key, number, known.get(key)) for key, value in row.items()]

    try:
        with path.open("rb") as file:
            found = sheets.kept(path, records(parquet.ParquetFile(file)))
    except (ArrowException, OSError, ValueError, IndexError) as error:
        raise Ambiguous(f"{path} is damaged, or no Parquet file. Download it again.") from error
    if len(image_columns) > 1:
        flags = " or ".join(f"--path-column={name}" for name in sorted(image_columns))
        raise Ambiguous(f"Several columns of {path} hold images. Choose one: {flags}.")
    return [sheets.Sheet("".join(image_columns), found, embedded)]
