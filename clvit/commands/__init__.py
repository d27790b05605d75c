"""The command line. Heavy libraries are imported only after the arguments have been read.

A command is a module with `add_arguments(parser)` and `run(arguments)`. Its docstring is its help.
"""

import argparse
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from clvit.commands import (
    audit,
    check,
    classes,
    combine,
    discover,
    embed,
    evaluate,
    explain,
    export,
    forget,
    history,
    learn,
    options,
    predict,
    process,
    rebuild,
    report,
    similar,
    sweep,
    train,
)
from clvit.errors import Stopped, UserError, did_you_mean
from clvit.storage import files

_ABOUT = "Teaches a Vision Transformer new classes without losing the old ones. Try --config=demo."
_COMMANDS = {
    "train": train,
    "learn": learn,
    "predict": predict,
    "evaluate": evaluate,
    "embed": embed,
    "similar": similar,
    "audit": audit,
    "discover": discover,
    "classes": classes,
    "history": history,
    "forget": forget,
    "combine": combine,
    "rebuild": rebuild,
    "explain": explain,
    "export": export,
    "sweep": sweep,
    "report": report,
    "check": check,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 2 for a user's mistake, 128 + N for signal N."""
    saves = False
    try:
        command, arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        saves = command in (train, learn, rebuild, sweep)
        process.configure(trains=saves or command is check)
        arguments.main = main  # A sweep runs each of its jobs as a command.
        status = command.run(arguments) or 0
        sys.stdout.flush()  # At exit, a failure would be past our reach.
        return status
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        if not multiprocessing.parent_process():  # A sweep speaks for its runs.
            advice = " The same command goes on from the last save." if saves else ""
            print(f"Stopped.{advice}", file=sys.stderr)
        return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)
    except BrokenPipeError:  # As after `| head`.
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in files.NO_ROOM:
            raise
        place = error.filename or "the output"
        advice = "Make room, and repeat the command."
        print(f"error: Cannot write {place}: {error.strerror}. {advice}", file=sys.stderr)
        return 2
    finally:
        _drop_what_stdout_refuses()


def _drop_what_stdout_refuses() -> None:
    """Otherwise Python would try it again at exit, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(argv: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    name = argv.pop(0) if argv and not argv[0].startswith("-") else ""
    if name and name not in _COMMANDS:
        raise UserError(
            f"There is no command {name}.{did_you_mean(name, _COMMANDS)}\n"
            f"The commands are {', '.join(_COMMANDS)}. To run a config, use --config={name}."
        )
    command = _COMMANDS.get(name, train)
    listed = (f"  {name:<10}{module.__doc__}" for name, module in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog=f"clvit {name}".strip(),
        description=command.__doc__ if name else _ABOUT,
        epilog=None if name else "\n".join(["commands, each with its own --help:", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    return command, options.parse(parser, argv)
