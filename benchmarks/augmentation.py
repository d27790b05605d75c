"""One core's rate of images by Pillow: python -m benchmarks.augmentation [CIFAR_SOURCE]"""

import functools
import statistics
import sys
import timeit

import numpy as np

from clvit.config import loading
from clvit.data import streams, tasks
from clvit.data.augment.transforms import Transform

_IMAGES = 1000


def rate(name: str, source: str) -> float:
    """Returns the median number of images a second, for a shipped config's recipe."""
    config = loading.load(name, {"data.source": source, "data.train_per_class": "10"}).config
    examples = tasks.open_dataset(config).train.in_memory()
    transform = Transform(config.model.image_size, **config.augment)
    positions, seeds = np.arange(_IMAGES) % len(examples), streams.example_seeds(0, _IMAGES)
    load = functools.partial(streams.load_batch, examples, positions, transform, seeds)
    times = timeit.repeat(load, number=1, repeat=5)
    return _IMAGES / statistics.median(times)


if __name__ == "__main__":
    for name in ("hc2d_cifar", "hc2d_cifar:cpu", "arcl_cifar", "arcl_cifar:cpu"):
        print(f"{name}: {rate(name, [*sys.argv[1:], 'cifar100'][0]):,.0f} images a second.")
