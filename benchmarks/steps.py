"""Times our steps beside the baselines': python -m benchmarks.steps --out=FILE.json [ENTRY ...]"""

import argparse
import contextlib
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import CASES, SEQ_FT, FirstStep, Flat
from benchmarks.workers import Worker, median_rates
from clvit.commands import options
from clvit.storage import files

_TOLERANCES = {False: 1e-3, True: 0.1}  # In float32, and in a GPU's bfloat16.


def disagreement(ours: FirstStep, theirs: FirstStep) -> dict[str, float]:
    """Returns the relative errors of the loss, and of the worst tensor's gradient and update."""

    def worst(one: Flat, other: Flat) -> float:
        # Some gradients are 0 but for rounding, such as that of a bias before a softmax.
        floor = 1e-4 * max(map(np.linalg.norm, other.values()))
        errors = [
            np.linalg.norm(one[path] - other[path]) / (np.linalg.norm(other[path]) + floor)
            for path in one.keys() | other.keys()
        ]
        return float(np.max(errors))

    def weighted(side: FirstStep) -> Flat:
        # Adam's first update is the gradient's sign, which is noise where that is tiny.
        return {path: side.updates[path] * np.abs(theirs.gradients[path]) for path in side.updates}

    return {
        "loss": abs(ours.loss / theirs.loss - 1),
        "gradients": worst(ours.gradients, theirs.gradients),
        "updates": worst(weighted(ours), weighted(theirs)),
    }


def compare(
    name: str, limits: dict[str, Worker], rounds: int, overrides: dict[str, str]
) -> dict[str, Any]:
    """Checks that the two sides of an entry agree, and then times them."""
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Worker("ours.Ours", CASES[name], overrides))
        inputs = ours.call("inputs")
        sides = {"ours": ours}
        theirs = {"baseline": inputs}
        if CASES[name].compiles:
            theirs["compiled"] = inputs._replace(is_compiled=True)
        for kind, given in theirs.items():
            sides[kind] = stack.enter_context(Worker(f"baselines.{CASES[name].baseline}", given))
        if name == "arcl_step":
            sides["seq_ft"] = stack.enter_context(Worker("ours.Ours", SEQ_FT, overrides))
        started = {kind: side.start("first_step") for kind, side in sides.items()}
        first = {kind: future.result() for kind, future in started.items()}
        errors = {kind: disagreement(first["ours"], first[kind]) for kind in theirs}
        for kind, own in errors.items():
            if not all(error < _TOLERANCES[inputs.is_gpu] for error in own.values()):
                raise SystemExit(f"{name}: the {kind} side differs from ours, by {own}.")
        for side in sides.values():
            side.reset_peak()
            side.rate()
        rates, flops = median_rates(sides | limits, rounds), ours.call("flops_per_image")
        limit = max(rates[library] for library in limits)
        entry = {
            "ratio": rates["ours"] / rates["baseline"],
            "share_of_limit": rates["ours"] * flops / limit,
            "baseline_share_of_limit": rates["baseline"] * flops / limit,
            "images_per_second": rates["ours"],
            "baseline_images_per_second": rates["baseline"],
            "peak_bytes": ours.peak_bytes(),
            "baseline_peak_bytes": sides["baseline"].peak_bytes(),
            "batch_size": inputs.config["batch_size"],
            "flops_per_image": flops,
            "limit_flops_per_second": {library: rates[library] for library in limits},
            "relative_errors": errors["baseline"],
        }
        if "compiled" in sides:
            entry["compiled"] = {
                "ratio": rates["ours"] / rates["compiled"],
                "images_per_second": rates["compiled"],
                "peak_bytes": sides["compiled"].peak_bytes(),
                "relative_errors": errors["compiled"],
            }
    return entry | (
        {"cost_over_seq_ft": rates["seq_ft"] / rates["ours"]} if "seq_ft" in rates else {}
    )


def main() -> None:
    """Writes an object with an entry for each comparison, and prints a line of each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=options.count, default=7)
    parser.set_defaults(overrides={})  # --config.KEY=VALUE changes our side, as in a run.
    arguments = options.parse(parser, sys.argv[1:])
    if unknown := set(arguments.entries) - set(CASES):
        parser.error(f"there is no entry {unknown.pop()}")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with Worker("limit.InJax") as in_jax:
        device, is_gpu = in_jax.call("describe")
        machine = {"device": device, "cores": len(os.sched_getaffinity(0))}
        machine |= {name: importlib.metadata.version(name) for name in ("jax", "torch")}
        with Worker("limit.InTorch", is_gpu) as in_torch:
            results, limits = {}, {"jax": in_jax, "torch": in_torch}
            for name in arguments.entries or CASES:
                entry = compare(name, limits, arguments.rounds, arguments.overrides)
                results[name] = entry | {"machine": machine}
                files.write_json(arguments.out, results)
                print(
                    f"{name}: {entry['ratio']:.2f} times the baseline's rate, at "
                    f"{entry['share_of_limit']:.0%} of the limit against "
                    f"{entry['baseline_share_of_limit']:.0%}, in "
                    f"{entry['peak_bytes'] / entry['baseline_peak_bytes']:.2f} of its memory.",
                    flush=True,
                )
                if compiled := entry.get("compiled"):
                    print(f"{name}: {compiled['ratio']:.2f} times torch.compile's.", flush=True)


if __name__ == "__main__":
    main()
