"""The exceptions that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the input or the settings. Its message names the cause and the fix."""


class Stopped(KeyboardInterrupt):
    """A signal has ended the work."""

    def __init__(self, signal: int):
        super().__init__()
        self.signal = signal


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Returns a sentence, with its leading space, that offers the nearest known word, if any."""
    nearest = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
