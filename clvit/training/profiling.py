"""Traces a few steps of each phase with JAX's profiler, for XProf, TensorBoard or Perfetto."""

import dataclasses
import logging
import urllib.parse
from pathlib import Path

import jax

from clvit.training.engine import Training

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Profiler:
    """Writes one trace for each name of a phase, of at least `steps` steps, under `folder`."""

    folder: Path
    steps: int
    _traced: set[str] = dataclasses.field(default_factory=set)
    _under_way: tuple[Path, int] | None = None  # The trace's folder, and the step at which it ends.

    def after_call(self, training: Training) -> None:
        """Starts after a phase's first call, which compiles, and stops once it has enough steps."""
        name, length = training.phase.name, training.phase.sampling.steps
        if self._under_way and training.step >= self._under_way[1]:
            training.wait()
            self.stop()
        elif name not in self._traced and training.step < length:
            self._traced.add(name)
            folder = self.folder / urllib.parse.quote(name, safe="")
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing every Python call would slow the steps.
            training.wait()
            jax.profiler.start_trace(str(folder), profiler_options=options)
            self._under_way = folder, min(training.step + self.steps, length)

    def stop(self) -> None:
        """Ends and writes the trace that is under way, if there is one."""
        under_way, self._under_way = self._under_way, None
        if under_way:
            jax.profiler.stop_trace()
            log.info("Wrote a profile to %s.", under_way[0])
