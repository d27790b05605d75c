"""Adds five images to a large learned folder: python -m benchmarks.adding [OLD_CLONE/main.py]

It uses the tests' tiny backbone, so the time that the already learned images cost is visible.
Each program makes its own model. The times are CPU seconds, each a median over new processes.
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


def cpu_seconds(*arguments: object) -> float:
    """Runs Python with these arguments."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(program: Path, root: Path, images: int, rounds: int) -> None:
    """Prints what each command of one program takes."""
    os.environ["CLVIT_CACHE"] = str(root / "cache")
    folder, model = write_collection(root / "images", images), root / "model"
    first = cpu_seconds(program, "learn", model, folder, *BACKBONE)
    print(f"{program}\n  learn {images:,}: {first:.1f}")
    turns, rng = [], np.random.default_rng(1)
    for turn in range(rounds):
        for label, pixels in enumerate(rng.integers(256, size=(5, 16, 16, 3), dtype=np.uint8)):
            Image.fromarray(pixels).save(folder / f"{label}/new {turn}.bmp")
        commands = {
            "learn 5 more": ["learn", model, folder],
            "classes": ["classes", model],
            "classes rename": ["classes", model, "rename", 100 + turn, f"renamed {turn}"],
        }
        turns.append([cpu_seconds(program, *words) for words in commands.values()])
    for name, own in zip(commands, zip(*turns, strict=True), strict=True):
        print(f"  {name}: {statistics.median(own):.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="more launchers to time")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for launcher in (Path(__file__).parents[1] / "main.py", *arguments.others):
        with tempfile.TemporaryDirectory() as scratch:
            measure(launcher, Path(scratch), arguments.images, arguments.rounds)
