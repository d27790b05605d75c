"""Decoded images in memory, which worker processes map instead of copying."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any

import numpy as np
from jaxtyping import UInt8

from clvit.errors import UserError

_Pixels = UInt8[np.ndarray, "height width 3"]


class SharedImages:
    """A list of decoded images, indexed by calling it.

    When it is first pickled, it moves the pixels to a temporary file, and workers receive only that
    file's descriptor. The file has no name, so it vanishes even if the process is killed.
    """

    def __init__(self, images: Iterable[_Pixels]):
        self._images = list(images)
        self._descriptor: int | None = None
        self._lock = threading.Lock()  # grain starts each worker from a thread of its own.

    def __call__(self, position: int) -> _Pixels:
        return self._images[position]

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._images:  # An empty file cannot be mapped.
            return SharedImages, ([],)
        shapes = np.array([image.shape for image in self._images])
        with self._lock:
            if self._descriptor is None:
                self._map(_written(self._images), shapes)
        return _received, (reduction.DupFd(self._descriptor), shapes)  # type: ignore[arg-type]

    def _map(self, descriptor: int, shapes: np.ndarray) -> None:
        weakref.finalize(self, os.close, descriptor)
        pixels = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        parts = np.split(pixels, np.cumsum(shapes.prod(axis=1))[:-1])
        self._images = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._descriptor = descriptor


def _written(images: list[_Pixels]) -> int:
    """Returns the descriptor of a new file that holds the images' pixels, one after another."""
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(image.tobytes() for image in images)
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        megabytes = sum(image.nbytes for image in images) / 2**20
        raise UserError(
            f"The workers share {megabytes:,.0f} MB of images through {tempfile.gettempdir()}: "
            f"{error.strerror}.\nSet TMPDIR to a folder with room, or add --config.data.workers=0."
        ) from error


def _received(handle: Any, shapes: np.ndarray) -> SharedImages:
    images = SharedImages([])
    images._map(handle.detach(), shapes)
    return images
