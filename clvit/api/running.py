"""Runs a config from Python, as `clvit --config` does."""

from typing import Any

import jax
from ml_collections import ConfigDict

from clvit.api.arguments import AnyPath, as_path
from clvit.config.loading import load_config, overridden
from clvit.data.workers import AUTO
from clvit.runs import experiment
from clvit.runs.reports.page import run_page


def run(config: str | ConfigDict, workdir: AnyPath) -> dict[str, Any]:
    """Takes a config through its tasks, or resumes it, and returns what `results.json` holds.

    `config` is a shipped config's name, a file or a `ConfigDict`. On several hosts, call
    `jax.distributed.initialize` first. Worker processes import the calling script again, so only
    a `data.workers` above 0 starts any.
    """
    folder = as_path(workdir)
    config = load_config(config) if isinstance(config, str) else config
    if config.data.workers == AUTO:
        config = overridden(config, {"data.workers": "0"})
    results = experiment.run(config, folder)
    if jax.process_index() == 0:
        run_page(folder)
    return results
