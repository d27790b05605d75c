"""Finds the machine's accelerator without JAX, and the build of JAX that it needs.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import importlib.metadata
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

_GOOGLE_PCI_VENDOR = "0x1ae0"
_ROOT = Path("/")
_DRIVERS = {"cuda12": "jax-cuda12-plugin", "cuda13": "jax-cuda13-plugin", "tpu": "libtpu"}


class Accelerator(NamedTuple):
    """A device's name, and the extra of `jax[...]` that drives it."""

    name: str
    extra: str


def find() -> Accelerator | None:
    """Returns the machine's NVIDIA GPU or TPU, if it has one."""
    return _nvidia_gpu() or (Accelerator("TPU", "tpu") if has_tpu() else None)


def has_tpu() -> bool:
    """Other hardware has these device files too, and Google's network card has that vendor."""
    chips = [*_ROOT.glob("dev/accel[0-9]*"), *_ROOT.glob("dev/vfio/[0-9]*")]
    vendors = (path.read_text().strip() for path in _ROOT.glob("sys/bus/pci/devices/*/vendor"))
    return bool(chips) and _GOOGLE_PCI_VENDOR in vendors


def warn_if_unused() -> str:
    """Warns if JAX computes on the CPU beside an accelerator, and returns the warning or ""."""
    import jax

    is_asked_for = os.environ.get("JAX_PLATFORMS") == "cpu"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() != "cpu" or is_asked_for or is_hidden or not (found := find()):
        return ""
    warning = f"JAX does not see this machine's {found.name}, so it computes on the CPU.\n"
    driver, pip = _DRIVERS[found.extra], [sys.executable, "-m", "pip"]
    # Two CUDA plugins both register the name "cuda", and JAX then fails with ALREADY_EXISTS.
    other = {"cuda12": "cuda13", "cuda13": "cuda12"}.get(found.extra)
    if has_other := bool(other and _is_installed(_DRIVERS[other])):
        packages = [f"jax-{other}-plugin", f"jax-{other}-pjrt"]
        warning += f"Run: {shlex.join([*pip, 'uninstall', '--yes', *packages])}\n"
    if _is_installed(driver) and not has_other:
        warning += (
            f"{driver} is installed, but did not start. Unset LD_LIBRARY_PATH, check "
            "CUDA_VISIBLE_DEVICES, and see JAX's own message above."
        )
    else:
        package = f"jax[{found.extra}]=={jax.__version__}"
        warning += f"Run: {shlex.join([*pip, 'install', package])}"
    log.warning("%s", warning)
    return warning


def may_be_used() -> bool:
    """Whether JAX has a plugin for an accelerator, and is not told to leave it alone."""
    return os.environ.get("JAX_PLATFORMS") != "cpu" and any(map(_is_installed, _DRIVERS.values()))


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _nvidia_gpu() -> Accelerator | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        name, driver, capability = listed.stdout.splitlines()[0].rsplit(", ", 2)
        # CUDA 13 needs driver 580, and has dropped the GPUs before Turing, such as P100 and V100.
        is_new = int(driver.partition(".")[0]) >= 580 and float(capability) >= 7.5
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None
    return Accelerator(name, "cuda13" if is_new else "cuda12")


if __name__ == "__main__":
    print(found.extra if (found := find()) else "cpu")
