"""Says which kind of device programs are traced for. All platform-specific code asks here."""

import contextlib
from collections.abc import Iterator

import jax

_assumed: list[str] = []


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu"."""
    return _assumed[-1] if _assumed else jax.default_backend()


@contextlib.contextmanager
def assuming(name: str) -> Iterator[None]:
    """Makes `platform` return `name` inside the block, even if this machine has no such device."""
    _assumed.append(name)
    try:
        yield
    finally:
        _assumed.pop()


def prefers_bfloat16() -> bool:
    """True for TPUs, and for GPUs from compute capability 8 on. Older ones only emulate it."""
    return platform() != "cpu" and float(getattr(jax.devices()[0], "compute_capability", 8)) >= 8
