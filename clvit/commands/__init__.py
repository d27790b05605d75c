"""The command line. Heavy libraries are imported only after the arguments have been read."""

import sys
from collections.abc import Sequence

from clvit.commands import process, train
from clvit.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 2 for a user's mistake, 130 if interrupted."""
    try:
        arguments = train.parse(sys.argv[1:] if argv is None else argv)
        process.configure()
        train.run(arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last save.", file=sys.stderr)
        return 130
    return 0
