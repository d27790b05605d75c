"""Changes what a model calls its classes. It touches no array, and so needs no JAX."""

from collections.abc import Sequence

from clvit.classifier.model import SavedModel
from clvit.data.sources.names import class_name
from clvit.data.sources.placeholders import is_placeholder
from clvit.errors import UserError, did_you_mean


def rename(model: SavedModel, old: str, new: str) -> SavedModel:
    """Renames a class. A folder with the old name still adds images to it."""
    (old,), new = known(model, [old]), valid(new)
    if new in model.classes:
        raise UserError(f"There is a class {new} already. To join the two, merge them.")
    return named(model, [old], new).with_change("edit", f"renaming {old} to {new}")


def named(model: SavedModel, names: Sequence[str], new: str) -> SavedModel:
    """Calls all of `names` `new`, and remembers what they were."""
    former = model.former_names | {name: model.columns[name] for name in names}
    return model.replace(
        names=[new if name in names else name for name in model.names],
        former_names={old: column for old, column in former.items() if old != new},
    )


def known(model: SavedModel, names: Sequence[str]) -> list[str]:
    """Returns the names as the model spells them, each once, or raises if one is no class."""
    names = [*dict.fromkeys(map(class_name, names))]
    for name in names:
        if name not in model.classes:
            hint = did_you_mean(name, model.classes) or " `clvit classes` lists them."
            raise UserError(f"There is no class {name}.{hint}")
    return names


def valid(name: str) -> str:
    """Returns a new name as a model spells it, or raises if it is blank or a placeholder."""
    if not name.strip():
        raise UserError("A class needs a name that is not blank.")
    if is_placeholder(name):
        raise UserError(f"clvit gives the name {name} to images without a class. Choose another.")
    return class_name(name)
