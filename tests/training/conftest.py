import functools

import pytest

from clvit import experiment
from clvit.training.engine import Engine
from tests.helpers import tiny_config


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
