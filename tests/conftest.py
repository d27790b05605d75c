import functools
import importlib.metadata
import logging
import multiprocessing.util
import os
import signal
from pathlib import Path

# Before JAX starts. The tests' programs are tiny, so compiling them well costs more than it saves.
os.environ["JAX_PLATFORMS"] = os.environ.get("CLVIT_TEST_PLATFORM", "cpu")
os.environ["CLVIT_CPU_ENGINE"] = "onnxruntime"  # The default, whatever else is installed.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
    # The older emitters compile in a third of the time. Later releases lack them.
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10.")
)

import jax
import pytest

from clvit.runs import experiment
from clvit.training.engine import Engine
from tests.helpers import ROOT, tiny_config
from tests.small_models import held_out, model_dir  # noqa: F401

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Keeps the tests out of the user's caches. Compiled programs are kept between test runs."""
    base = tmp_path_factory.getbasetemp()
    multiprocessing.util.get_temp_dir()  # Before a test sets one that is too long for a socket.
    compiled = os.environ.get("CLVIT_TEST_COMPILED") or str(ROOT / ".pytest_cache" / "compiled")
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", compiled)
        patch.setenv("CLVIT_CACHE", str(base / "cache"))
        patch.setenv("TFDS_DATA_DIR", str(base / "no-tfds"))
        yield


@pytest.fixture(scope="module", autouse=True)
def _bounded_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    yield
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty clvit cache."""
    monkeypatch.setenv("CLVIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def _process_settings():
    """Undoes what a command that runs in this process sets."""
    log, handler = logging.getLogger("clvit"), signal.getsignal(signal.SIGTERM)
    log.setLevel(logging.INFO)
    yield
    log.handlers, log.propagate = [], True
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    """Runs each config once. Returns the results, the workdir and each phase's first state."""

    @functools.cache
    def run(spec, *overrides):
        workdir, starts, start = tmp_path_factory.mktemp("run"), {}, Engine.start

        def spy(engine, phase, task, state, *arguments):
            starts[task, phase.name] = state
            return start(engine, phase, task, state, *arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Engine, "start", spy)
            return experiment.run(tiny_config(*overrides, spec=spec), workdir), workdir, starts

    return run
