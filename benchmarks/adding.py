"""Adds five images to a large learned folder: python -m benchmarks.adding

It uses the tests' tiny backbone, so the time that the already learned images cost is visible.
The times are CPU seconds, each a median over new processes.

With --images=5000 --rounds=2 on a 2.6 GHz Xeon, the first `learn` took 24 and the second 9.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.lifecycle import BACKBONE, write_collection

_MAIN = Path(__file__).parents[1] / "main.py"


def cpu_seconds(*arguments: object) -> float:
    """Runs a clvit command in a new process, and returns its CPU time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, _MAIN, *map(str, arguments)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(root: Path, images: int, rounds: int) -> None:
    """Prints what each command takes."""
    os.environ["CLVIT_CACHE"] = str(root / "cache")
    folder, model = write_collection(root / "images", images), root / "model"
    first = cpu_seconds("learn", model, folder, *BACKBONE)
    print(f"learn {images:,}: {first:.1f}")
    turns, rng = [], np.random.default_rng(1)
    for turn in range(rounds):
        for label, pixels in enumerate(rng.integers(256, size=(5, 16, 16, 3), dtype=np.uint8)):
            Image.fromarray(pixels).save(folder / f"{label}/new {turn}.bmp")
        commands = {
            "learn 5 more": ["learn", model, folder],
            "classes": ["classes", model],
            "classes rename": ["classes", model, "rename", 100 + turn, f"renamed {turn}"],
        }
        turns.append([cpu_seconds(*words) for words in commands.values()])
    for name, own in zip(commands, zip(*turns, strict=True), strict=True):
        print(f"{name}: {statistics.median(own):.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), arguments.images, arguments.rounds)
