"""A finished run as a few lines of text."""

from collections.abc import Mapping
from typing import Any

_MOST_COLUMNS = 12


def summary(results: Mapping[str, Any]) -> str:
    """Returns the accuracy matrix and the headline figures. A long run shows some of its tasks."""
    matrix = results["accuracy_matrix"]
    count = min(len(matrix), _MOST_COLUMNS)
    shown = sorted({round(k * (len(matrix) - 1) / max(count - 1, 1)) for k in range(count)})
    lines = [
        f"Accuracy (%) on each task's {results['split']} images",
        "after task" + "".join(f"{j + 1:>6}" for j in shown) + "    all",
    ]
    for k in shown:
        cells = "".join(f"{matrix[k][j]:6.1f}" if j <= k else " " * 6 for j in shown)
        lines.append(f"{k + 1:>10}{cells}{results['accuracy'][k]:7.1f}")
    lines += ["", f"{_headline(results).capitalize()}."]
    if len(matrix) > 1 and (task_known := results.get("task_incremental")):
        lines.append(f"Told each image's task: {_headline(task_known)}.")
    if domains := results.get("domains"):
        lines.append(f"The tasks are the domains {', '.join(domains)}.")
    for name, figures in results["other_heads"].items():
        lines.append(
            f"With the {name} head instead of the {results['head']}: {_headline(figures)}."
        )
    return "\n".join(lines)


def _headline(figures: Mapping[str, Any]) -> str:
    return (
        f"average {figures['average_accuracy']:.1f}%, last {figures['last_accuracy']:.1f}%, "
        f"forgetting {figures['forgetting']:.1f} points"
    )
