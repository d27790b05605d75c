"""Refuses a config whose keys are each valid, but do not go together."""

import logging

from ml_collections import ConfigDict

from clvit.config.loading import flatten
from clvit.errors import UserError
from clvit.heads import HEADS, kind_of, kinds
from clvit.storage.network import checkpoints_in

log = logging.getLogger(__name__)

# The others add parameters for a task's classes, or weigh its classes against the earlier ones.
_FOR_DOMAINS = (
    "finetune",
    "replay",
    "hc2d",
    "lwf",
    "ewc",
    "icarl",
    "derpp",
    "er_ace",
    "frozen",
    "seq_ft",
    "arcl",
    "joint",
)
_RESERVED_HEAD_NAMES = ("own", "refitted")  # A saved model and `measure.refit` use these.


def check(config: ConfigDict) -> None:
    """Raises a `UserError` that names the keys in conflict."""
    train = config.train
    if bool(config.data.train_list) != bool(config.data.test_list):
        raise UserError("Give both data.train_list and data.test_list, or neither.")
    if train.schedule in ("cosine", "dytox") and train.warmup_epochs >= train.epochs:
        log.warning("train.warmup_epochs is not below train.epochs, so the rate never peaks.")
    if config.method.startswith("dytox") and train.head_start != "random":
        raise UserError("DyTox's heads each read their own token. Set train.head_start=random.")
    if config.method == "ranpac" and train.head_start == "zero":
        raise UserError("RanPAC trains a cosine head, which cannot start at 0. Use random.")
    _check_heads(config)
    if 0 < config.memory.per_class < config.memory.shards:
        raise UserError(
            f"memory.per_class must be 0, or memory.shards={config.memory.shards} or more."
        )
    if config.data.increment == "domains":
        _check_domains(config)
    elif config.data.domain_order:
        raise UserError("data.domain_order is for data.increment=domains. Set that, or clear it.")
    if not config.model.weights:
        _check_convit(config)
    if joins_backbones(config):
        check_ensemble(config)


def _check_heads(config: ConfigDict) -> None:
    head, train = kind_of(config.head), config.train
    names = [getattr(kind, "name", "") for kind in kinds(config)]
    for kind, name in zip(kinds(config), names, strict=True):
        is_taken = HEADS.get(name, kind) is not kind or names.count(name) > 1
        if is_taken or not name.isidentifier() or name in _RESERVED_HEAD_NAMES:
            raise UserError(
                f"The head {kind.__name__} needs a name of its own. In its class, set "
                'name = "my_head".'
            )
    if config.measure.refit and not head.can("solve"):
        raise UserError("measure.refit needs a closed-form head, such as head=discriminant.")
    if train.lone_class and not (train.head_start == "discriminant" and head.has_scatter):
        raise UserError(
            "train.lone_class needs the earlier classes' statistics. Set "
            "train.head_start=discriminant, and head=auto, cosine or discriminant."
        )
    for kind in kinds(config) if train.freeze_after else ():
        if not kind.can("solve"):
            raise UserError(
                f"The {kind.name} head needs training for each class, which train.freeze_after "
                "ends. Choose one that does not, such as class_mean or discriminant."
            )


def joins_backbones(config: ConfigDict) -> bool:
    """Whether the backbone, or a candidate for it, is several checkpoints."""
    names = config.model.weights, *config.model.candidates
    return any(len(checkpoints_in(str(weights))) > 1 for weights in names)


def check_ensemble(config: ConfigDict) -> None:
    """Refuses to train an ensemble of backbones."""
    are_closed_form = all(kind.can("solve") for kind in kinds(config))
    if config.learner or config.method != "frozen" or not are_closed_form:
        raise UserError(
            "An ensemble of backbones cannot be trained. Use method=frozen with a closed-form "
            "head, as --config=frozen does, or give model.weights one backbone."
        )


def _check_convit(config: ConfigDict) -> None:
    if config.train.parameters == "qkv":
        raise UserError("train.parameters=qkv needs a pretrained ViT. Set model.weights.")
    values = flatten(config)
    for whole, part in (("model.width", "model.heads"), ("model.image_size", "model.patch_size")):
        if values[whole] % values[part]:
            raise UserError(f"{whole}={values[whole]} must be a multiple of {part}={values[part]}.")
    patch_size = config.model.patch_size
    if config.model.stem == "convolutional" and (patch_size < 2 or patch_size.bit_count() > 1):
        raise UserError(f"model.patch_size={patch_size} must be 2, 4, 8, ... for this model.stem.")


def _check_domains(config: ConfigDict) -> None:
    if config.data.train_list:
        raise UserError("data.increment=domains reads each domain's folder. Clear the two lists.")
    if not (config.learner or config.method in _FOR_DOMAINS or config.train.freeze_after == 1):
        raise UserError(
            f"method={config.method} needs new classes in each task, and data.increment=domains "
            f"brings none. Choose one of {', '.join(_FOR_DOMAINS)}."
        )
