"""Lists the changes that made a model, with their dates."""

import argparse
import datetime

from clvit.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `history`."""
    options.add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints a line for each change, the oldest first, with its date in this machine's time."""
    from clvit.classifier import saved

    history = saved.load(arguments.model, only=()).history
    print(f"{'Date':<19}  Classes  Change")
    for change in history:
        date, text = change.date, change.description
        when = f"{datetime.datetime.fromisoformat(date).astimezone():%F %T}" if date else "unknown"
        print(f"{when:<19}  {change.classes:>7,}  {text[0].upper()}{text[1:]}")
