"""Formats a check's results, as JSON for a bug report and as text for the terminal."""

import math
import resource
import sys
from typing import Any

import jax

from clvit.data.workers import AUTO
from clvit.runs.check.cards import Card
from clvit.runs.check.comparisons import Comparison
from clvit.runs.check.timing import Projection
from clvit.training.progress import duration

_WAITING_SHARE = 0.15  # Below this share of the steps' time, waiting is lost in the noise.


def of_timing(projection: Projection, workers: int, cores: int) -> dict[str, Any]:
    """Returns the JSON's entries on time and memory."""
    memory = jax.local_devices()[0].memory_stats() or {}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    steps = [phase["device_bytes"] for phase in projection.phases.values()]
    return {
        "projected_seconds": sum(projection.seconds.values()),
        "projection_is_whole": projection.is_whole,
        "seconds": projection.seconds,
        "phases": projection.phases,
        **bottleneck(projection, workers, cores, jax.default_backend() == "cpu"),
        "peak_bytes": {
            "compiled_step": max(steps, default=0) or None,
            "device": memory.get("peak_bytes_in_use"),
            "device_limit": memory.get("bytes_limit"),
            "host": peak if sys.platform == "darwin" else peak * 1024,
        },
    }


def bottleneck(projection: Projection, workers: int, cores: int, is_cpu: bool) -> dict[str, str]:
    """Says whether "input" or "compute" limits the run, and what to change."""
    phases = projection.phases.values()

    def total(name: str) -> float:
        return sum(phase["steps"] * phase[name] for phase in phases)

    step, compute, making = map(total, ("step_seconds", "compute_seconds", "input_seconds"))
    # A step can also be slow for other reasons, such as a busy machine.
    if not phases or min(step - compute, making) <= _WAITING_SHARE * step:
        advice = (
            "An accelerator would help most."
            if is_cpu
            else "More devices would help. So may fewer micro_batches, and remat=false."
        )
        return {"bottleneck": "compute", "advice": advice}
    needed = math.ceil(2 * making / compute)
    if needed >= cores:
        advice = f"Keeping up takes about {needed + 1} cores, and this process has {cores}."
    elif workers == AUTO or workers >= needed:
        advice = "There are enough workers. Put the images on a local disk, or raise data.cache_mb."
    else:
        advice = f"Add --config.data.workers={needed}, or {AUTO} to have it chosen for each phase."
    waiting = f"The devices wait for {1 - compute / step:.0%} of the steps' time."
    return {"bottleneck": "input", "advice": f"{waiting} {advice}"}


def comparison_line(one: Comparison) -> str:
    """Returns a line of the table."""
    verdict = "ok" if one.passed else "FAILED"
    if one.error is None:
        return f"{verdict:<7}{one.name:<42}{one.note.partition(chr(10))[0]}"
    return f"{verdict:<7}{one.name:<42}error {one.error:.1e}, at most {one.tolerance:g}"


def timing_text(found: dict[str, Any]) -> str:
    """Formats the result of `of_timing` as text."""
    lines = [f"{'':<14}{'In all':>14}{'Steps':>11}{'A step':>12}{'Compute':>12}{'Input':>12}"]
    for name, seconds in found["seconds"].items():
        lines.append(f"{name:<14}{duration(seconds):>14}")
        if phase := found["phases"].get(name):
            times = (phase[f"{part}_seconds"] for part in ("step", "compute", "input"))
            lines[-1] += f"{phase['steps']:>11,}" + "".join(f"{1e3 * t:>9,.1f} ms" for t in times)
    places = {"compiled_step": "for the largest step", "device": "on a device"}
    places |= {"device_limit": "available there", "host": "on the host"}
    peaks = found["peak_bytes"]
    memory = (
        f"{peaks[name] / 1e9:.2f} GB {place}" for name, place in places.items() if peaks[name]
    )
    lines += ["", f"Peak memory: {', '.join(memory)}."]
    lines.append(f"Projected time: {duration(found['projected_seconds'])}.")
    if not found["projection_is_whole"]:
        lines[-1] += " That is rough: the check ran out of time before it had seen every stage."
    return "\n".join([*lines, f"The bottleneck is {found['bottleneck']}. {found['advice']}"])


def largest_bytes(found: dict[str, Any]) -> int:
    """Returns the most memory that a card needs at once: a program's, beside the task's images."""
    largest = max((program["device_bytes"] for program in found["programs"]), default=0)
    return largest + found["resident_bytes"]


def target_text(found: dict[str, Any], card: Card) -> str:
    """Formats the result of `target.rehearse` as text."""
    width = max((len(program["name"]) for program in found["programs"]), default=0)
    lines = [f"{'Program, on each card':<{width}}{'GB':>8}{'Kernels':>9}{'GFLOP':>10}"]
    for one in found["programs"]:
        sizes = f"{one['device_bytes'] / 1e9:>8.2f}{one['kernels']:>9,}{one['flops'] / 1e9:>10,.1f}"
        lines.append(f"{one['name']:<{width}}{sizes}")
    needed, images = largest_bytes(found), found["resident_bytes"]
    lines += ["", f"A card needs {needed / 1e9:.1f} of its {card.memory_bytes / 1e9:.0f} GB"]
    lines[-1] += f", of which a task's images take {images / 1e9:.2f}." if images else "."
    if needed > card.memory_bytes:
        lines[-1] += " That does NOT fit. Raise micro_batches, or use more cards."
    parts = ", ".join(f"{name} {duration(time)}" for name, time in found["seconds"].items())
    return "\n".join(
        [
            *lines,
            f"This host works {1e3 * found['host_seconds_per_step']:.2f} ms for a training step.",
            f"Estimated time, not measured: {duration(found['projected_seconds'])} ({parts}).",
            f"It assumes {card.flops_per_second / 1e12:.0f} TFLOP/s and "
            f"{card.seconds_per_kernel * 1e6:.0f} µs a kernel, and leaves out autotuning, saves "
            "and the traffic between cards.",
        ]
    )
