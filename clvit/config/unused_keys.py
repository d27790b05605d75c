"""Finds the keys of a config that its method and its heads do not read."""

from collections.abc import Mapping
from typing import Any

from clvit.heads import HEADS
from clvit.learners.methods import METHODS


def find(values: Mapping[str, Any]) -> dict[str, str]:
    """Returns the keys of a flat config that have no effect, each with the setting to blame."""
    if values["learner"] or values["method"] not in METHODS:  # It may read anything.
        return {}
    heads = values["head"], *values["other_heads"], values["train.head_start"]
    read = (
        *METHODS[values["method"]].keys,
        *(key for name in heads if name in HEADS for key in HEADS[name].keys),
    )
    has_own_head = not {values["head"], *values["other_heads"]} <= HEADS.keys()
    optional = {
        "method": tuple(key for method in METHODS.values() for key in method.keys),
        "head": tuple(key for head in HEADS.values() for key in head.keys if not has_own_head),
    }
    unused = {
        key: f"{setting}={values[setting]}"
        for setting, prefixes in optional.items()
        for key in values
        if key.startswith(prefixes) and not key.startswith(read)
    }
    if values["hc2d.placement"] == "during":  # Phase II is then the `train` phase.
        own = (key for key in values if key.startswith("hc2d.consolidate."))
        unused = dict.fromkeys(own, "hc2d.placement=during") | unused
    if values["memory.per_class"]:
        unused = {"memory.size": f"memory.per_class={values['memory.per_class']}"} | unused
    if values["data.increment"] == "domains":
        cuts = ("data.num_tasks", "data.first_task_size", "data.task_sizes")
        unused |= dict.fromkeys(cuts, "data.increment=domains")
    return unused
