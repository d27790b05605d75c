"""What the commands and the Makefile make of the machine. Its accelerators are stand-ins."""

import importlib.metadata
import os
import subprocess
import sys
from unittest import mock

import jax
import pytest

from clvit import hardware
from clvit.commands import accelerators, process
from clvit.models import networks
from tests.helpers import ROOT


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Returns a function that sets what `nvidia-smi` prints."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(accelerators, "_ROOT", tmp_path)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "ACCELERATOR", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)

    def answer(text, status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return answer


@pytest.mark.parametrize(
    ("listed", "status", "extra"),
    [
        (
            "NVIDIA H100, 580.65.06, 9.0\nNVIDIA H100, 580.65.06, 9.0",
            0,
            "cuda13",
        ),
        ("Tesla T4, 550.54.15, 7.5", 0, "cuda12"),
        ("Tesla V100-SXM2-16GB, 580.65.06, 7.0", 0, "cuda12"),
        ("No devices were found", 6, None),
    ],
)
def test_make_installs_the_jax_that_the_gpu_needs(gpu, tmp_path, listed, status, extra):
    gpu(listed, status)
    command = ["make", "--dry-run", "demo", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert f"requirements.txt 'jax[{extra}]'" in lines if extra else "jax[cuda" not in lines
    assert ("uninstall --quiet --yes jax-cuda13-plugin" in lines) == (extra == "cuda12")


@pytest.mark.parametrize(("vendor", "extra"), [("0x1ae0", "tpu"), ("0x8086", None)])
def test_a_tpu_is_told_from_other_hardware(gpu, tmp_path, vendor, extra):
    gpu("", 9)
    for name, text in (("dev/vfio/0", ""), ("sys/bus/pci/devices/0/vendor", f"{vendor}\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert getattr(accelerators.find(), "extra", None) == extra


def installed(package):
    return mock.patch.object(importlib.metadata, "distributions", lambda name: [name == package])


@pytest.mark.parametrize(
    ("capability", "precision"), [("6.0", "float32"), ("7.5", "float32"), ("10.0", "bfloat16")]
)
def test_a_gpu_that_only_emulates_bfloat16_computes_in_float32(capability, precision, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [mock.Mock(compute_capability=capability)])
    with hardware.assuming("gpu"):
        assert networks.resolve_precision("auto") == precision


@pytest.mark.parametrize(("package", "is_tuned"), [("none", True), ("libtpu", False)])
def test_malloc_is_tuned_only_where_the_cpu_trains(package, is_tuned, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(process.platform, "libc_ver", lambda: ("glibc", ""))
    with installed(package), mock.patch.object(process.ctypes, "CDLL") as library:
        process.configure()
    assert library.called == is_tuned


BUSY_TPU = """
import sys
from clvit.commands import process
process.configure(trains=sys.argv[1] == "train")
import jax
from jax._src import xla_bridge

def busy():
    raise RuntimeError("The TPU is already in use")

xla_bridge.register_backend_factory("tpu", busy, priority=300, fail_quietly=True)
if jax.config.jax_platforms is None:  # As JAX does on a TPU VM.
    jax.config.update("jax_platforms", "tpu,cpu")
print(jax.default_backend())
"""


@pytest.mark.parametrize(("command", "printed"), [("predict", "cpu\n"), ("train", "")])
def test_only_a_short_command_leaves_a_busy_tpu_for_the_cpu(command, printed, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    program = [sys.executable, "-c", BUSY_TPU, command]
    done = subprocess.run(program, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == printed and ("already in use" in done.stderr) == (not printed)


def test_a_gpu_that_jax_does_not_see_is_named_with_the_fix(gpu, monkeypatch, caplog):
    gpu("Tesla T4, 550.54.15, 7.5")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with mock.patch.object(importlib.metadata, "distributions", return_value=[]):
        accelerators.warn_if_unused()
    assert "does not see this machine's Tesla T4" in caplog.text
    assert f"-m pip install 'jax[cuda12]=={jax.__version__}'" in caplog.text
    with installed("jax-cuda12-plugin"):
        assert "jax-cuda12-plugin is installed, but" in accelerators.warn_if_unused()
    with installed("jax-cuda13-plugin"):
        removal, addition = accelerators.warn_if_unused().splitlines()[1:]
    assert "uninstall --yes jax-cuda13-plugin jax-cuda13-pjrt" in removal and "cuda12" in addition
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert not accelerators.warn_if_unused()


COMPILE = """
from clvit.commands import process
process.configure()
import jax
print(jax.jit(lambda x: x + 1)(1))
"""


@pytest.mark.slow
def test_a_compiled_program_that_was_cut_short_is_replaced(cache, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def run():
        done = subprocess.run([sys.executable, "-c", COMPILE], cwd=ROOT, capture_output=True)
        assert done.stdout == b"2\n" and b"Error reading" not in done.stderr

    run()
    [entry] = process.compiled_programs().glob("*lambda*")
    entry.write_bytes(entry.read_bytes()[:100])
    run()
    assert entry.stat().st_size > 500
