"""Scores a model on a folder of class folders, or on its test/ if it has one."""

import argparse
import dataclasses
import json

from clvit.commands import options
from clvit.reports.formats import Cell, Number, Table, as_text

_CONFUSIONS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `evaluate`."""
    options.add_model(parser, takes_exports=True)
    parser.add_argument(
        "folder",
        type=options.path,
        metavar="FOLDER",
        help="holds a folder of images for each class",
    )
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="json has one object"
    )


def run(arguments: argparse.Namespace) -> None:
    """Prints the accuracy in all, by class and by addition, and the commonest confusions."""
    from clvit.lifecycle import evaluation, serving
    from clvit.lifecycle.predictor import ENTRIES

    folder = evaluation.folder_to_score(arguments.folder)
    predictor, model = serving.open_model(arguments.model, (*ENTRIES, "learned"))
    scores = evaluation.evaluate(predictor, folder, model)
    if arguments.format == "json":
        print(json.dumps(dataclasses.asdict(evaluation.summary(scores))))
        return

    def rows(heading: str, groups: dict[str, list[str]]) -> list[dict[str, Cell]]:
        parts = {name: scores.of(members) for name, members in groups.items()}
        return [
            {
                heading: name,
                "Images": Number(len(part), style=",d"),
                "Accuracy": Number(part.accuracy),
            }
            for name, part in parts.items()
            if len(part)
        ]

    additions = {str(k): names for k, names in enumerate(model.additions if model else (), start=1)}
    confusions: list[dict[str, Cell]] = [
        {"Class": truth, "Taken for": answer, "Images": Number(count, style=",d")}
        for truth, answer, count in scores.confusions(_CONFUSIONS)
    ]
    print(
        f"Accuracy is {scores.accuracy:.1f}% and the calibration error "
        f"{scores.calibration_error:.1f} points, on {len(scores):,} images."
    )
    by_class = rows("Class", {name: [name] for name in scores.classes})
    for table in filter(None, (by_class, rows("Addition", additions), confusions)):
        print(f"\n{as_text(Table('', '', table))}")
