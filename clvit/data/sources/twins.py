"""Settles class names that differ only in spacing, case or a plural's ending."""

import dataclasses
import re
from collections.abc import Collection, Mapping

from clvit.data.labelled import Source
from clvit.data.sources import names, rows


def refuse_twins(source: Source, known: Collection[str], choice: str) -> Source:
    """Stops if a new class is spelled nearly as another, unless `choice` is one of `TWINS`."""
    source = with_one_spacing(source, known)
    found = names.twins(sorted(source.train.classes), [*known])
    if found and not choice:
        raise rows.Ambiguous(
            f"{source.name} has classes that are spelled nearly as others: "
            f"{names.few(f'{name!r} and {other!r}' for name, other in found.items())}. Choose:\n"
            "  --twins=same: each pair is one class, under the second name\n"
            "  --twins=different: they are separate classes"
        )
    return _renamed(source, found) if choice == "same" else source


def with_one_spacing(source: Source, known: Collection[str]) -> Source:
    """Merges classes whose names differ only in their spaces, which nobody can see."""
    given = [*source.train.classes, *(source.test.classes if source.test else ())]
    spelled = [*sorted(given, key=lambda name: name == _spaced(name)), *known]
    chosen = {_spaced(name): name for name in spelled}  # The last spelling wins.
    return _renamed(source, {name: chosen[_spaced(name)] for name in given if name not in known})


def _spaced(name: str) -> str:
    return " ".join(re.sub("[\u200b\u2060\ufeff]", "", name).split())


def _renamed(source: Source, new_names: Mapping[str, str]) -> Source:
    test = source.test and rows.renamed(source.test, new_names)
    return dataclasses.replace(source, train=rows.renamed(source.train, new_names), test=test)
