"""Loads a config file and applies `--config.KEY=VALUE` overrides."""

import ast
import contextlib
import copy
import dataclasses
import json
import re
import runpy
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from clvit.config.defaults import default_config
from clvit.errors import UserError, did_you_mean
from clvit.storage import provenance, trees

# These keys change how a run is carried out, not what it computes.
OPERATIONAL = (
    "display_name",
    "logger",
    "measure.profile_steps",
    "checkpoint_seconds",
    "micro_batches",
    "remat",
    "fused_attention",
    "data.cache_mb",
    "data.device_memory_fraction",
    "data.token_cache_mb",
    "data.feature_cache_mb",
    "data.cache_joined",
    "data.workers",
)


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A config with its overrides applied, and what else its file says.

    Attributes:
        config: The values.
        name: The default workdir's name.
        variant: The one chosen, or "".
        variants: The file's `VARIANTS`.
        next_steps: The file's `NEXT_STEPS`: flags to suggest after the run, by what they show.
    """

    config: ConfigDict
    name: str
    variant: str
    variants: tuple[str, ...]
    next_steps: Mapping[str, str]


def load_config(spec: str) -> ConfigDict:
    """Returns a config to change or run, given its file or a shipped one's name: "NAME:variant"."""
    return load(spec, {}).config


def load(spec: str, overrides: Mapping[str, str]) -> Loaded:
    """Loads "FILE[:variant]", where FILE is a path or a shipped config's name.

    The file defines `get_config()`. If that takes a variant, the file lists them in `VARIANTS`.
    """
    file, variant = spec.rsplit(":", 1) if ":" in Path(spec).name else (spec, "")
    path = _find(file)
    with _mistakes_in(path):
        module = runpy.run_path(str(path)) if path.suffix == ".py" else {}
    if "get_config" not in module:
        raise UserError(f"{path} is not a config: that is a Python file with a get_config().")
    variants = tuple(module.get("VARIANTS", ()))
    if variant and variant not in variants:
        raise UserError(
            f"{path.name} has no variant {variant!r}. It has: {', '.join(variants) or 'none'}."
        )
    with _mistakes_in(path):
        config = module["get_config"](variant) if variant else module["get_config"]()
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {path} must return a ConfigDict, not {config!r}.")
    if "method" in overrides and config.get("learner"):
        raise UserError(f"The learner in {path} replaces its method. Leave --config.method out.")
    if path.resolve() in _shipped().values():  # A file of the user's keeps the one it builds on.
        config.recipe = f"{path.stem}:{variant}" if variant else path.stem
    elif _has_own_code(config):  # The values say all else that a file can change.
        config.file_sha256 = provenance.file_sha256(path, config.file_sha256)
    name = f"{path.stem}-{variant}" if variant else path.stem
    next_steps = module.get("NEXT_STEPS", {})
    return Loaded(overridden(config, overrides), name, variant, variants, next_steps)


def overridden(config: ConfigDict, overrides: Mapping[str, str]) -> ConfigDict:
    """Returns a copy of `config` with `overrides`, which are values as they would be typed."""
    config = _copied(config)
    for key, text in overrides.items():
        _override(config, key, text)
    return config


def _copied(config: ConfigDict) -> ConfigDict:
    """The logger stays the same object, since its owner may be waiting for the metrics."""
    return copy.deepcopy(config, {id(config.logger): config.logger} if config.logger else {})


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by dotted key."""
    return trees.flattened(config, ".")


def as_json(config: ConfigDict) -> dict[str, Any]:
    """Returns the values as a record holds them. A user's learner or head is noted by name."""
    # A logger belongs to the process that runs, and a saved model could not call it.
    return json.loads(json.dumps(config.to_dict() | {"logger": None}, default=_name_of))


def from_json(stored: Mapping[str, Any]) -> ConfigDict:
    """Undoes `as_json`, except that a user's learner or head stays a name."""
    values = {k: tuple(one) if isinstance(one, list) else one for k, one in flatten(stored).items()}
    with (config := default_config()).unlocked():  # A user's config may have keys of its own.
        config.update(trees.nested(values, "."))
    return config


def as_stored(config: ConfigDict) -> ConfigDict:
    """Returns the config as it will be after a save and a load."""
    return from_json(as_json(config))


def with_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with these JSON values, which are given by dotted key."""
    config = _copied(config)
    config.update_from_flattened_dict(
        {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
    )
    return config


def values_of(config: ConfigDict) -> dict[str, Any]:
    """Returns the JSON values by dotted key."""
    return flatten(as_json(config))


def recipe_values(recipe: str) -> dict[str, Any]:
    """Returns the values of a shipped config, or the defaults if `recipe` names none."""
    name, _, variant = recipe.partition(":")
    if name not in _shipped():  # The name may come from a record, which must never run a file.
        return values_of(default_config())
    return values_of(load_config(f"{_shipped()[name]}:{variant}"))


def is_rival(name: str) -> bool:
    """Whether that is a shipped config of another paper's method."""
    return name in _shipped() and _shipped()[name].parent.name == "rivals"


def departures(config: ConfigDict) -> set[str]:
    """Returns the keys in which `config` differs from its recipe."""
    usual = recipe_values(config.recipe)
    return {key for key, value in values_of(config).items() if value != usual.get(key, object())}


def method_name(config: ConfigDict) -> str:
    """Returns the name of the config's own learner, or else its method."""
    return as_json(config)["learner"] or config.method


def _name_of(code: Any) -> str:
    from clvit.heads.own import is_head_class  # Reading a saved config need not wait for the heads.

    name = getattr(code, "__qualname__", type(code).__name__)
    return getattr(code, "name", name) if is_head_class(code) else name


def _has_own_code(config: ConfigDict) -> bool:
    """Whether a value is a function or a class that shapes the run, such as a learner."""
    values = [value for key, value in flatten(config).items() if key not in OPERATIONAL]
    return "file_sha256" in config and any(map(callable, [*values, *config.get("other_heads", ())]))


@contextlib.contextmanager
def _mistakes_in(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The file is the user's own code.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(f"{path}{''.join(lines[-1:])}: {_explained(error)}") from error


def _explained(error: Exception) -> str:
    """ml_collections lists the whole config in its refusal of a new key."""
    if not (new_key := re.search(r'Key "(.*?)" does not exist and cannot be added', str(error))):
        return f"{type(error).__name__}: {error}"
    known = {part for key in flatten(default_config()) for part in key.split(".")}
    return (
        f"There is no config key {new_key[1]}.{did_you_mean(new_key[1], known)}\n"
        "To add a key of your own, set it inside `with config.unlocked():`."
    )


def _shipped() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # The wheel has the configs inside the package; a checkout has them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    paths = [*sorted(folder.glob("*.py")), *sorted(folder.glob("rivals/*.py"))]
    return {path.stem: path for path in paths}


def _find(file: str) -> Path:
    if Path(file).is_file():
        return Path(file)
    shipped = _shipped()
    name = file.removeprefix("configs/").removeprefix("rivals/").removesuffix(".py")
    if name not in shipped:
        raise UserError(
            f"There is no config {file}. Give a file's path, or one of: {', '.join(shipped)}."
        )
    return shipped[name]


def _override(config: ConfigDict, key: str, text: str) -> None:
    current = flatten(config)
    if key not in current:
        raise UserError(f"There is no config key {key}.{did_you_mean(key, current)}")
    if key == "file_sha256":
        raise UserError(f"{key} is the digest of the config's file, and cannot be set.")
    kind = str if key == "head" else type(current[key])
    if kind not in _PARSERS:
        raise UserError(f"{key} can be set only in a config file.")
    parse, expected = _PARSERS[kind]
    try:
        value = parse(text)
    except (ValueError, KeyError) as error:
        raise UserError(f"{key}={text} is not {expected}.") from error
    config.update_from_flattened_dict({key: value})


def _parse_tuple(text: str) -> tuple[Any, ...]:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return tuple(filter(None, (word.strip() for word in text.strip("()[]").split(","))))
    return tuple(value) if isinstance(value, tuple | list) else (value,)


_PARSERS: dict[type, tuple[Any, str]] = {
    bool: (
        lambda text: {"true": True, "1": True, "false": False, "0": False}[text.lower()],
        "true or false",
    ),
    int: (int, "a whole number"),
    float: (float, "a number"),
    str: (str, "text"),
    tuple: (_parse_tuple, "a list"),
}
