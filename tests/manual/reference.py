"""Generates docs/reference.md from the code. `python -m tests.manual.reference` rewrites it."""

import argparse
import collections
import dataclasses
import inspect
import itertools

import clvit
from clvit import commands
from clvit.config import default_config, loading
from clvit.config.descriptions import DESCRIPTIONS
from tests.helpers import ROOT
from tests.manual.test_public import exported

PAGE = ROOT / "docs" / "reference.md"
INTRODUCTION = """# Reference

This page is [generated from the code](contributing.md#the-manual). Everything on it is public.
When something changes, the [changelog](../CHANGELOG.md) gives the upgrade step."""
COMMANDS = """## Commands

A mistake exits with status 2. `clvit COMMAND --help` also describes the positional arguments."""
CONFIGS = """## Config keys

Set a key with `--config.KEY=VALUE`, and separate a list's values by commas. The values below are
those of `default_config()`, which each shipped config changes.
A method ignores the other methods' keys."""
API = """## Python API

The docstrings have the arguments and the array shapes.
`Model`'s methods take their commands' flags as keyword arguments."""
ALIASES = {  # A type alias has no docstring.
    "Batch": 'A dict of arrays: "image", "label", and "weight", which is 0 for padding.',
    "Stage": "A `Phase`, a `Survey`, an `Update`, or any function from a state to the next.",
    "State": 'A dict of pytrees of NumPy arrays, with the network under "params".',
}


def described_keys():
    return [key for section in DESCRIPTIONS.values() for keys in section for key in keys.split()]


def _actions(command):
    command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
    return [one for one in parser._actions if one.help != argparse.SUPPRESS], parser.usage


def _name(action):
    if not action.option_strings:
        name = action.metavar + "..." * (action.nargs in ("+", "*"))
        return f"[{name}]" if action.nargs in ("?", "*") else name
    value = action.metavar or "|".join(action.choices or ())
    return "=".join(filter(None, [action.option_strings[0], value]))


def _entry(action):
    return f"- `{_name(action)}`" + (f": {action.help}." if action.help else "")


def _commands():
    parsed = {name: _actions(command) for name, command in commands._COMMANDS.items()}
    flags = {name: [one for one in own if one.option_strings] for name, (own, _) in parsed.items()}
    users = collections.defaultdict(list)  # The commands that have each flag, with the same help.
    for name, own in flags.items():
        for flag in own:
            users[_entry(flag)].append(name)

    yield COMMANDS
    for name, (actions, usage) in parsed.items():
        words = [_name(one) for one in actions if one.required or not one.option_strings]
        forms = [line.strip() for line in (usage or "").splitlines() if "%(prog)s" in line]
        forms = [form % {"prog": f"clvit {name}"} for form in forms]
        yield f"### {name}"
        called = ", ".join(f"`{form}`" for form in forms or [" ".join(["clvit", name, *words])])
        yield f"{called}: {commands._COMMANDS[name].__doc__}"
        yield "\n".join(entry for entry in map(_entry, flags[name]) if users[entry] == [name])

    yield "### Shared flags"
    shared = collections.defaultdict(list)
    for entry, names in users.items():
        if len(names) > 1:
            shared[", ".join(f"`{name}`" for name in names)].append(entry)
    for names, entries in shared.items():
        yield from (f"For {names}:", "\n".join(entries))


def _keys():
    defaults = loading.flatten(default_config())

    def setting(key):
        value = defaults[key]
        if isinstance(value, tuple):
            value = ",".join(map(str, value))
        text = f"{value:g}" if isinstance(value, float) else "" if value is None else str(value)
        return f"`{key}={text}`" if text else f"`{key}`"

    yield CONFIGS
    for title, section in DESCRIPTIONS.items():
        yield f"### {title}"
        named = ((", ".join(map(setting, keys.split())), text) for keys, text in section.items())
        yield "\n".join(f"- {settings}: {text}" for settings, text in named)


def _summary(name, value):
    """Returns the first sentence of the docstring, and a result's fields."""
    first = ALIASES.get(name) or inspect.getdoc(value).splitlines()[0].partition(". ")[0]
    is_result = name in clvit.__all__ and dataclasses.is_dataclass(value)
    fields = f"({', '.join(one.name for one in dataclasses.fields(value))})" if is_result else ""
    return f"- `{name}{fields}`: {first.removesuffix('.')}."


def _api():
    yield API
    for module, names in itertools.groupby(exported(), key=lambda row: row[0]):
        yield f"### {module}"
        yield "\n".join(_summary(name, value) for _, name, value in names)
        if module == "clvit":
            members = (pair for pair in inspect.getmembers(clvit.Model) if pair[0][0] != "_")
            yield "\n".join(_summary(f"Model.{name}", one) for name, one in members)


def text():
    return "\n\n".join(filter(None, [INTRODUCTION, *_commands(), *_keys(), *_api()])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
