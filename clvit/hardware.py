"""Which kind of device programs are written for. Code that suits only one kind asks here."""

import contextlib
from collections.abc import Iterator

import jax

_assumed: list[str] = []


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu"."""
    return _assumed[-1] if _assumed else jax.default_backend()


@contextlib.contextmanager
def assuming(name: str) -> Iterator[None]:
    """Has the programs inside written for another platform, which this machine may lack."""
    _assumed.append(name)
    try:
        yield
    finally:
        _assumed.pop()


def prefers_bfloat16() -> bool:
    """True for TPUs, and for GPUs from compute capability 8 on. Older ones only emulate it."""
    return platform() != "cpu" and float(getattr(jax.devices()[0], "compute_capability", 8)) >= 8
