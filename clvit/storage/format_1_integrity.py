"""What a whole record of format 1 holds. Those have no digest, so this is how damage shows."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_RUN = {
    "run": "task stage step origin scores confusion losses first_step code_sha256 resumes seconds",
    "run.origin": "labels_sha256 data_sha256 weights_sha256 normalisation",
}
_MODEL = {
    "model": "config network names task_sizes temperature is_calibrated prior_temperature "
    "former_names change",
    "model.network": "kind spec columns task_tokens image_size mean std",
    "model.config": "batch_size checkpoint_seconds fused_attention head learner method "
    "micro_batches other_heads precision remat seed",
    "model.config.arcl": "axis clip maps order per_head reading regions threshold",
    "model.config.augment": "crop eval_crop eval_stretch flip magnitude padding policy",
    "model.config.average": "floor",
    "model.config.balance": "epochs learning_rate schedule views",
    "model.config.data": "cache_mb class_order domains first_task_size largest_classes num_tasks "
    "order source split task_sizes test_list test_per_class token_cache_mb train_list "
    "train_per_class validation_fraction workers",
    "model.config.dytox": "distillation divergence_weight mixup",
    "model.config.frozen": "views",
    "model.config.hc2d": "alpha anchor anchor_mass beta core_mass diagnose gamma lambda_ind "
    "lambda_neg lambda_pos placement tokens views",
    "model.config.hc2d.consolidate": "epochs learning_rate schedule",
    "model.config.hc2d.separate": "epochs learning_rate schedule",
    "model.config.heads": "carry fit_shrinkage refine_epochs shrinkage",
    "model.config.memory": "shards size",
    "model.config.model": "depth drop_path heads image_size mean mlp_ratio patch_size std stem "
    "weights width",
    "model.config.train": "epochs head_rate_factor head_start label_smoothing learning_rate "
    "optimizer parameters repeats schedule temperature warmup_epochs weight_decay",
    "arrays.learned": "digests labels",
}
_SPECS = {
    "vit": "patch_size width heads depth hidden activation epsilon layer_scale",
    "convit": "patch_size width heads depth mlp_ratio drop_path stem",
}
_OPTIONAL_ENTRIES = {
    "memory": "pixels shapes labels shards",
    "probes": "embeddings labels digests",
    "statistics": "means counts",
}


def fault(record: dict[str, Any], folder: Path) -> str:
    """Says what is wrong with the record of `folder`, if anything is."""
    try:
        for place, keys in _required(record, folder):
            for key in keys:
                _at(record, place)[key]
        for keys in record["arrays"].values():
            if not all(isinstance(name + digest, str) for name, digest in keys.values()):
                return "it does not say where an array is"
        if "model" in record:
            found, expected = len(record["model"]["names"]), sum(record["model"]["task_sizes"])
            if found != expected:
                return f"it has {found} class names for {expected} classes"
    except KeyError as error:
        return f"it lacks {error}"
    except (AttributeError, TypeError, ValueError):
        return "a value in it is of the wrong kind"
    return ""


def _required(record: dict[str, Any], folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields places in the record, each with the keys that it must have."""
    wanted = {name: keys for name, keys in _OPTIONAL_ENTRIES.items() if name in record["arrays"]}
    wanted = {f"arrays.{name}": keys for name, keys in wanted.items()}
    if "model" in record:
        wanted |= _MODEL | {"model.network.spec": _SPECS[_at(record, "model.network.kind")]}
        if (head := _at(record, "model.config.head")) != "concatenated":
            wanted["arrays.heads"] = f"{head}/kernel {head}/bias"
            wanted["arrays.statistics"] = _OPTIONAL_ENTRIES["statistics"]
    elif "learned" in record["arrays"] and not _is_attempt(record):
        wanted |= _MODEL  # Of a run's saves, only the last has that entry.
    if not _is_attempt(record) and ("run" in record or "model" not in record):
        wanted |= _RUN
    yield from ((place, keys.split()) for place, keys in wanted.items())
    yield "arrays.params", _stored_params(record, folder)


def _is_attempt(record: dict[str, Any]) -> bool:
    """Whether an unfinished `learn` saved it. Such a save records no origin."""
    return "run" in record and record["run"]["origin"] == {}


def _stored_params(record: dict[str, Any], folder: Path) -> list[str]:
    """Returns those of the network's parameters that its checkpoints are seen to hold."""
    keys = []
    for name in {name for name, _ in record["arrays"]["params"].values()}:
        if name.startswith("params-"):
            # A damaged checkpoint is reported when its arrays are read.
            with contextlib.suppress(OSError, ValueError, LookupError):
                about = json.loads((folder / "checkpoints" / name / "_METADATA").read_bytes())
                keys += [leaf["key_metadata"][0]["key"] for leaf in about["tree_metadata"].values()]
    return [key for key in keys if key.startswith(("encoder/", "readout/", "head/"))]


def _at(record: dict[str, Any], place: str) -> Any:
    for key in place.split("."):
        record = record[key]
    return record
