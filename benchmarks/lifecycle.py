"""CPU time and peak memory of each command on a large collection: python -m benchmarks.lifecycle

The backbone is the tests' tiny one, so that clvit's own work shows.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.scaling import clvit

_SIDE = 16
BACKBONE = (
    f"--config.model.weights={Path(__file__).parents[1] / 'tests/golden/vit/dinov2'}",
    f"--config.model.image_size={_SIDE}",
)


def write_collection(folder: Path, images: int, classes: int = 1000, seed: int = 1) -> Path:
    """Writes each class's own pattern under noise, in which no image is a copy of another."""
    patterns, rng = np.random.default_rng(0), np.random.default_rng(seed)
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        pattern = patterns.integers(128, size=(_SIDE, _SIDE, 3), dtype=np.uint8)
        noises = rng.integers(128, size=(images // classes, *pattern.shape), dtype=np.uint8)
        for index, noise in enumerate(noises):
            Image.fromarray(pattern + noise).save(folder / str(label) / f"{index}.bmp")
    return folder


def measure(title: str, *arguments: Any) -> None:
    """Runs a command in a new process, and prints what that took."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(clvit, *arguments).result()
        usage = pool.submit(resource.getrusage, resource.RUSAGE_SELF).result()
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    print(f"  {title}: {seconds:.0f} CPU seconds, {peak / 1e9:.2f} GB", flush=True)


def main(root: Path, images: int, classes: int) -> None:
    """Takes one model through every command."""
    print(f"{images:,} images of {classes:,} classes", flush=True)
    os.environ.update(CLVIT_CACHE=str(root / "cache"), JAX_ENABLE_COMPILATION_CACHE="false")
    folder, model = write_collection(root / "images", images, classes), root / "model"
    measure("learn", "learn", model, folder, *BACKBONE)
    twin = shutil.copytree(model, root / "twin")
    for label in range(100):
        (folder / f"{label}/0.bmp").rename(folder / f"{label + 1}/moved.bmp")
    measure("learn --relabel, 100 images", "learn", model, folder, "--relabel")
    withdrawn = [folder / f"{label}/1.bmp" for label in range(100)]
    measure("forget, 100 images", "forget", model, *withdrawn)
    measure("classes remove", "classes", model, "remove", "500")
    measure("combine, nearly all shared", "combine", root / "both", model, twin)
    measure("predict", "predict", model, folder, "--unknown", "--coverage=0.5")
    others = write_collection(root / "others", images, classes, seed=2)
    measure("evaluate", "evaluate", model, others)
    measure("audit --report", "audit", model, folder, f"--report={root / 'audit'}")
    measure("discover", "discover", model, folder, f"--out={root / 'found'}", "--link")
    measure("rebuild", "rebuild", model, folder, "--config.head=class_mean")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--classes", type=int, default=1000)
    for count in (arguments := parser.parse_args()).images:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), count, arguments.classes)
