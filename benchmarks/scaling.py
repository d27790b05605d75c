"""Time and peak memory at one size and at ten times that: python -m benchmarks.scaling

Measured once on 2 CPU cores: from 2,000 to 20,000 images, a streamed run's peak memory went from
1.13 to 1.15 GB, and `predict`'s from 0.54 to 0.53 GB. From 100 to 1,000 classes, the discriminant
head went from 6 to 28 MB on the disk, and the refined head from 113 to 1,156 MB.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clvit import commands

_RUN = (
    *("--config=hc2d_cifar:cpu", "--config.data.cache_mb=0", "--config.train.epochs=2"),
    *("--config.hc2d.views=0", "--config.memory.size=200", "--config.data.order=shuffled"),
)
_WIDTH, _CLASSES_A_TASK, _IMAGES_A_CLASS = 768, 100, 50


def write_noise(folder: Path, classes: int, images: int) -> Path:
    """Writes `images` pictures of 64 by 64 pixels into each class's folder."""
    rng = np.random.default_rng(0)
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        for index in range(images):
            pixels = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / str(label) / f"{index}.jpg")
    return folder


def clvit(*arguments: Any) -> str:
    """Runs a command in this process, without its output."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if status := commands.main([*map(str, arguments)]):
        raise SystemExit(status)
    return ""


def fit_heads(head: str, classes: int, workdir: Path) -> str:
    """Adds random features to a head a task at a time, and saves after each as a run does."""
    from clvit.config import load_config
    from clvit.heads import HEADS
    from clvit.models.classifier import fresh_linear
    from clvit.storage.network import Network
    from clvit.training.checkpoints import Checkpoints, Record

    config, rng = load_config("arcl_cifar"), np.random.default_rng(0)
    checkpoints = Checkpoints(workdir)
    config.heads.refine_epochs = 1
    state: dict[str, Any] = {"params": {"head": {"linear": fresh_linear(rng, _WIDTH, classes)}}}
    fitter, kept = (
        HEADS[head](config, Network("vit", {"width": _WIDTH}, classes, 224, (), ())),
        None,
    )
    for task, labels in enumerate(np.arange(classes).reshape(-1, _CLASSES_A_TASK)):
        features = rng.standard_normal((labels.size * _IMAGES_A_CLASS, _WIDTH), np.float32)
        kept = fitter.add(kept, features, labels.repeat(_IMAGES_A_CLASS))
        fitted = fitter.fit(kept, state["params"]["head"]["linear"], task)
        state = state | {"statistics": {head: kept}, "heads": {head: fitted}}
        checkpoints.save(Record(task=task + 1), state)
    checkpoints.wait()
    return f", {sum(path.stat().st_size for path in workdir.rglob('*')) / 1e6:,.0f} MB on the disk"


def measure(title: str, work: Callable[..., str], *arguments: Any) -> None:
    """Does `work` in a new process, and prints what that took."""
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        note = pool.submit(work, *arguments).result()
        peak = pool.submit(resource.getrusage, resource.RUSAGE_SELF).result().ru_maxrss * 1024
    seconds = time.perf_counter() - start
    print(f"{title}: {seconds:.0f} seconds, {peak / 1e9:.2f} GB{note}.", flush=True)


def main(root: Path) -> None:
    """Every run compiles afresh, so that the larger of two has no advantage."""
    os.environ.update(CLVIT_CACHE=str(root / "cache"), JAX_ENABLE_COMPILATION_CACHE="false")
    for classes, images, tasks in ((10, 200, 5), (10, 2000, 5), (100, 200, 50)):
        folder = write_noise(root / f"{classes}x{images}", classes, images)
        flags = f"--config.data.source={folder}", f"--config.data.num_tasks={tasks}"
        title = f"{classes * images:,} streamed images in {tasks} tasks"
        measure(title, clvit, *_RUN, *flags, f"--workdir={folder}-run")
    few = write_noise(root / "few", 2, 5)
    measure("learn", clvit, "learn", root / "model", few, "--config.model.image_size=28")
    for images in (200, 2000):
        title = f"predict on {10 * images:,} images"
        measure(title, clvit, "predict", root / "model", root / f"10x{images}")
    for head in ("discriminant", "refined"):
        for classes in (100, 1000):
            workdir = root / f"{head}{classes}"
            measure(f"{head} head, {classes:,} classes", fit_heads, head, classes, workdir)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
