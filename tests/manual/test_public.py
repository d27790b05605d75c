"""What every later release has to keep. `python -m tests.manual.test_public` prints it anew."""

import argparse
import importlib
import inspect
from pathlib import Path

from clvit import commands
from clvit.config import default_config, loading
from clvit.heads import HEADS
from clvit.learners.methods import METHODS
from clvit.runs.sweeps.named import SWEEPS
from tests.helpers import ROOT

MODULES = ["clvit", "clvit.config", "clvit.heads", "clvit.learners", "clvit.models"]
MODULES += ["hc2d_jax", "arcl_jax", "arcl_jax.linen", "arcl_jax.nnx"]
ALIASES = ("Batch", "Stage", "State")


def exported():
    for module in map(importlib.import_module, MODULES):
        yield from ((module.__name__, name, getattr(module, name)) for name in module.__all__)


def arguments(function):
    def bare(parameter):
        default = getattr(parameter.default, "__name__", None)
        is_function = default and parameter.default is not parameter.empty
        return parameter.replace(
            annotation=parameter.empty, default=... if is_function else parameter.default
        )

    return inspect.Signature([*map(bare, inspect.signature(function).parameters.values())])


def surface():
    for module, name, value in exported():
        has_arguments = name not in (*ALIASES, "UserError")
        yield f"{module}.{name}{arguments(value) if has_arguments else ''}"
        for member, part in inspect.getmembers(value) if name == "Model" else ():
            if not member.startswith("_"):
                yield f"{module}.{name}.{member}{arguments(part) if callable(part) else ''}"
    for name, command in ({"": commands.train} | commands._COMMANDS).items():
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        flags = (next(iter(one.option_strings), one.dest.upper()) for one in parser._actions)
        yield " ".join(filter(None, ["clvit", name, *flags]))
    for path in sorted((ROOT / "configs").glob("*.py")):
        yield " ".join(["config", path.stem, *loading.load(path.stem, {}).variants])
    keys = loading.flatten(default_config())
    for kind, names in (("sweep", SWEEPS), ("method", METHODS), ("head", HEADS), ("key", keys)):
        yield from (f"{kind} {name}" for name in sorted(names))


def test_nothing_is_exported_or_withdrawn_by_accident():
    assert [*surface()] == Path(__file__).with_name("public.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(surface()))
