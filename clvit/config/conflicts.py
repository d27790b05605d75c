"""Refuses a protocol that the config's data, method or heads cannot follow."""

from ml_collections import ConfigDict

from clvit.errors import UserError
from clvit.heads import HEADS, wanted

# The others add parameters for a task's classes, or weigh its classes against the earlier ones.
_FOR_DOMAINS = (
    "finetune",
    "replay",
    "hc2d",
    "lwf",
    "ewc",
    "icarl",
    "frozen",
    "seq_ft",
    "arcl",
    "joint",
)


def check_protocol(config: ConfigDict) -> None:
    """Raises a `UserError` that names the keys in conflict."""
    for head in wanted(config) if config.train.freeze_after else ():
        if not HEADS[head].is_closed_form:
            raise UserError(
                f"The {head} head needs training for each class, which train.freeze_after ends. "
                "Choose one that does not, such as class_mean or discriminant."
            )
    if 0 < config.memory.per_class < config.memory.shards:
        raise UserError(
            f"memory.per_class must be 0, or memory.shards={config.memory.shards} or more."
        )
    if config.data.increment == "domains":
        _check_domains(config)
    elif config.data.domain_order:
        raise UserError("data.domain_order is for data.increment=domains. Set that, or clear it.")


def _check_domains(config: ConfigDict) -> None:
    if config.data.train_list:
        raise UserError("data.increment=domains reads each domain's folder. Clear the two lists.")
    if not (config.learner or config.method in _FOR_DOMAINS or config.train.freeze_after == 1):
        raise UserError(
            f"method={config.method} needs new classes in each task, and data.increment=domains "
            f"brings none. Choose one of {', '.join(_FOR_DOMAINS)}."
        )
