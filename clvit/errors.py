"""The one exception that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Returns a sentence, with its leading space, that offers the nearest known word, if any."""
    nearest = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
