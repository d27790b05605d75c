"""The content of `results.json`. Accuracies are in percent."""

import hashlib
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from clu import parameter_overview
from flax import traverse_util
from jaxtyping import PyTree

from clvit.config.loading import as_json, method_name
from clvit.data.tasks import Task
from clvit.heads import wanted
from clvit.learners import task_stages
from clvit.learners.base import MEASURES, Learner
from clvit.models.networks import resolve_precision
from clvit.storage import provenance
from clvit.training import devices
from clvit.training.checkpoints import Record
from clvit.training.phase import State

REFITTED = "refitted"  # The scores of `measure.refit` are listed as a head of this name.


def collect(
    learner: Learner, tasks: Sequence[Task], record: Record, state: State
) -> dict[str, Any]:
    """Sums up a finished run."""
    config, head = learner.setup.config, learner.setup.heads[0].name
    test_counts = [len(task.test) for task in tasks]
    by_head = {
        name: accuracies([scores[name]["correct"] for scores in record.scores], test_counts)
        | _top5([scores[name]["top5"] for scores in record.scores], test_counts)
        | {"task_incremental": _task_incremental([own[name] for own in record.scores], test_counts)}
        for name in [*wanted(config), *[REFITTED] * config.measure.refit]
    }
    stored, flops = stored_bytes(state, head), state.get("flops", {}).get("total", 0)
    return {
        "method": method_name(config),
        "recipe": config.recipe,
        "split": config.data.split,
        "tasks": [list((tasks[0] if task.domain else task).names) for task in tasks],
        "domains": [task.domain for task in tasks if task.domain],
        "train_counts": [len(task.train) for task in tasks],
        "test_counts": test_counts,
        **by_head.pop(head),
        "head": head,
        "other_heads": by_head,
        "task_confusion": record.confusion,
        "attention_drift": state["drift"]["percent"].tolist() if "drift" in state else [],
        "diagnosis": {name: row.tolist() for name, row in state.get("diagnosis", {}).items()},
        "phase_means": _phase_means(record.losses),
        **record.origin,
        "weights": learner.setup.model.weights,
        "first_step": record.first_step or {"loss": None, "grad_norm": None},
        "parameters": int(parameter_overview.count_parameters(state["params"])),
        "params_sha256": params_sha256(state["params"]),
        "stored_images": _stored_images(learner, tasks, state),
        "stored_bytes": sum(stored.values()),
        "stored_bytes_by_part": stored,
        "training_flops": float(flops) if config.measure.flops else None,
        "fused_attention": record.fused_attention,
        "resumes": record.resumes,
        "seconds": round(record.seconds, 1),
        "devices": devices.describe(),
        "precision": resolve_precision(config.precision),
        "code_sha256": provenance.code_sha256(),
        "config": as_json(config),
    }


def _stored_images(learner: Learner, tasks: Sequence[Task], state: State) -> int | None:
    """A run that embeds the earlier images again needs them all."""
    setup = learner.setup
    embeds_again = setup.config.heads.embed_again and not setup.is_frozen
    if embeds_again and any(task_stages.trains(learner, task) for task in tasks[1:]):
        return sum(len(task.train) for task in tasks)
    return learner.stored_images(state)


def stored_bytes(state: State, head: str) -> dict[str, int]:
    """Returns the size of each state entry needed to predict with `head` or to learn more."""
    kept = {name: entry for name, entry in state.items() if name not in MEASURES}
    kept |= {name: state[name].get(head) for name in ("statistics", "heads") if name in state}
    leaves = {name: map(np.asarray, jax.tree.leaves(entry)) for name, entry in kept.items()}
    sizes = {name: sum(leaf.nbytes for leaf in own) for name, own in leaves.items()}
    return {name: size for name, size in sorted(sizes.items()) if size}


def _phase_means(losses: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Averages each logged term over the steps of a phase, in all tasks."""
    sums: dict[str, dict[str, np.ndarray]] = {}
    for before, entry in zip([{"step": 0}, *losses], losses, strict=False):
        steps = entry["step"] - before["step"] if entry["step"] > before["step"] else entry["step"]
        own = sums.setdefault(entry["phase"], {})
        for name in sorted(entry.keys() - {"task", "phase", "step"}):
            own[name] = own.get(name, 0) + steps * np.array([entry[name], 1])
    return {
        phase: {name: float(total / steps) for name, (total, steps) in own.items()}
        for phase, own in sums.items()
    }


def accuracies(correct: Sequence[Sequence[int]], test_counts: Sequence[int]) -> dict[str, Any]:
    """Derives the usual figures from `correct[k][j]`, the right answers on task j after task k."""
    matrix = [[100 * right / test_counts[j] for j, right in enumerate(row)] for row in correct]
    accuracy = [100 * sum(row) / sum(test_counts[: len(row)]) for row in correct]
    return {
        "accuracy_matrix": matrix,
        "accuracy": accuracy,
        "average_accuracy": statistics.fmean(accuracy),
        "last_accuracy": accuracy[-1],
        "forgetting": forgetting(matrix),
        "backward_transfer": backward_transfer(matrix),
    }


def _task_incremental(
    scores: Sequence[dict[str, Any]], test_counts: Sequence[int]
) -> dict[str, Any] | None:
    """Returns None for domain tasks, and for old saves that lack the within-task counts."""
    correct = [own.get("within_task", []) for own in scores]
    return accuracies(correct, test_counts) if all(correct) else None


def _top5(correct: Sequence[int], test_counts: Sequence[int]) -> dict[str, Any]:
    accuracy = (100 * np.array(correct) / np.cumsum(test_counts)).tolist()
    return {
        "top5_accuracy": accuracy,
        "average_top5_accuracy": statistics.fmean(accuracy),
        "last_top5_accuracy": accuracy[-1],
    }


def forgetting(matrix: Sequence[Sequence[float]]) -> float:
    """Returns the mean of (best earlier accuracy - final accuracy) over all tasks but the last."""
    *earlier, final = matrix
    drops = [max(row[j] for row in earlier[j:]) - final[j] for j in range(len(earlier))]
    return statistics.fmean(drops) if drops else 0.0


def backward_transfer(matrix: Sequence[Sequence[float]]) -> float:
    """Returns the mean of (final accuracy - accuracy just after it) over all tasks but the last."""
    changes = [matrix[-1][j] - row[j] for j, row in enumerate(matrix[:-1])]
    return statistics.fmean(changes) if changes else 0.0


def params_sha256(params: PyTree) -> str:
    """Digests every parameter's path, shape and bytes."""
    digest = hashlib.sha256()
    for path, leaf in sorted(traverse_util.flatten_dict(params, sep="/").items()):
        digest.update(f"{path}{leaf.shape}".encode())
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()
