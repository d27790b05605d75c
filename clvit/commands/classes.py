"""Lists, renames, merges or removes a model's classes, or undoes its last change."""

import argparse
import logging
import shlex
from pathlib import Path

from clvit.commands import options
from clvit.errors import UserError
from clvit.runs.reports.formats import Cell, Number, Table, as_text

log = logging.getLogger(__name__)

_USAGE = {
    "list": "[list]",
    "rename": "rename OLD NEW",
    "merge": "merge CLASS... --into=NAME",
    "remove": "remove CLASS...",
    "undo": "undo",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `classes`."""
    parser.usage = "\n       ".join(f"%(prog)s MODEL_DIR {usage}" for usage in _USAGE.values())
    options.add_model(parser)
    parser.add_argument("action", nargs="?", choices=_USAGE, default="list", help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--into", metavar="NAME", help="the merged class's name (default: the last CLASS)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Carries out the action, and says what it did."""
    from clvit.classifier import saved

    action, names, folder = arguments.action, arguments.names, arguments.model
    counts = {"rename": len(names) == 2, "merge": bool(names), "remove": bool(names)}
    if not counts.get(action, not names) or (arguments.into is not None and action != "merge"):
        raise UserError(f"Write the command as: clvit classes MODEL_DIR {_USAGE[action]}")
    if action == "list":
        _list(folder)
    elif action == "undo":
        print(f"{folder} is back to its version after {saved.undo(folder).last_change}.")
    elif action == "rename":
        _rename(folder, *names)
    else:
        _edit(folder, action, names, arguments.into)


def _list(folder: Path) -> None:
    import collections

    from clvit.classifier import saved

    model, counts = saved.load(folder, only=()), saved.image_counts(folder)
    images: collections.Counter[str | None] = collections.Counter()
    for name, count in zip(model.names, counts, strict=True):
        images[name] += count
    former = collections.defaultdict(list)
    for old, column in model.former_names.items():
        if old not in images:  # A later class may have taken the name.
            former[model.names[column]].append(old)
    rows: list[dict[str, Cell]] = [
        {
            "Class": name,
            "Images": Number(images[name], style=",d"),
            "Addition": Number(number, style="d"),
            "Former names": ", ".join(former[name]) or None,
        }
        for number, added in enumerate(model.additions, start=1)
        for name in added
    ]
    method = model.config.learner or model.config.method
    log.info("The model uses the method %s and the head %s.", method, model.config.head)
    print(as_text(Table("", "", rows)))


def _rename(folder: Path, old: str, new: str) -> None:
    from clvit.classifier import saved
    from clvit.edit import naming
    from clvit.storage import workdir

    saved.require(folder)
    with workdir.claim(folder):
        model = naming.rename(saved.load(folder, only=()), old, new)
        saved.save_names(model, folder)
    print(f"{folder} knows {len(model.classes)} class(es) after {model.last_change}.")


def _edit(folder: Path, action: str, names: list[str], into: str | None) -> None:
    from clvit.classifier import saved
    from clvit.edit import class_edits, forgetting
    from clvit.storage import workdir

    saved.require(folder)
    with workdir.claim(folder):
        model = before = saved.load(folder)
        if action == "merge":
            model = class_edits.merge(model, names, names[-1] if into is None else into)
        else:
            model = class_edits.remove(model, names)
        saved.save(model, folder, started_from=before.commit)
    print(f"{folder} knows {len(model.classes)} class(es) after {model.last_change}.")
    if action == "remove":
        removed = forgetting.of_classes(before, {*before.classes} - {*model.classes})
        remains = forgetting.remains(before, removed) or [forgetting.NOTHING_REMAINS]
        purge = shlex.join(["clvit", "forget", str(folder), "--purge"])
        print(*remains, sep="\n")
        print(f"The previous version is kept, so you can undo this. `{purge}` erases it.")
        if (folder / "report.html").exists():
            print("report.html and attention.npz may still show the removed images.")
