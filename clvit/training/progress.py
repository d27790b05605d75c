"""Shows how far a run is and how long it has left: a bar on a terminal, plain lines elsewhere."""

import collections
import itertools
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from clvit.training.phase import Phase

log = logging.getLogger(__name__)

_FIRST_LINE_SECONDS = 5
_LINE_SECONDS = 30
_Item = TypeVar("_Item")


def duration(seconds: float) -> str:
    """Writes a length of time in the one unit that suits it."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} second{'' if round(seconds) == 1 else 's'}"


def counted(items: Iterable[_Item], total: int, size: int = 1) -> Iterator[_Item]:
    """Yields `items` and shows progress if they are slow. Each holds `size` of `total` images."""
    options: dict[str, Any] = {"unit": " images", "delay": 2, "leave": False, "disable": None}
    with tqdm(desc="Reading", total=total, **options) as bar:
        for done, item in zip(itertools.count(0, size), items):
            now = time.monotonic()
            if not done:  # The first item includes compilation, so timing starts after it.
                start, next_line = now, now + _FIRST_LINE_SECONDS
            elif bar.disable and now >= next_line:
                left, next_line = (now - start) / done * (total - done), now + _LINE_SECONDS
                log.info("Image %d/%d, about %s left.", done + 1, total, duration(left))
            bar.update(min(size, total - done))
            yield item


def rough_cost(phase: Phase) -> float:
    """Guesses the cost of a phase's step, where training the whole model costs 1."""
    if phase.frozen_pass is None:
        return 1
    views, epochs = phase.frozen_pass.views, phase.sampling.epochs
    return 0.1 + 0.5 * (min(1, views / epochs) if views else 1)


class Progress:
    """Estimates the time left from the measured speed of each kind of phase.

    A phase that has not started is estimated from the current one, scaled by `rough_cost`.
    """

    def __init__(self, phases: Sequence[Phase], steps_done: int, advice: str = ""):
        """Starts `steps_done` into the first of `phases`. `advice` follows the first estimate."""
        self._costs = {phase.name: rough_cost(phase) for phase in phases}
        self._left = collections.Counter[str]()
        for phase in phases:
            self._left[phase.name] += phase.sampling.steps
        if phases:
            self._left[phases[0].name] -= steps_done
        self._steps = collections.Counter[str]()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._advice = advice
        self._start = self._last_step = time.monotonic()
        self._next_line: float | None = None
        self._bar = tqdm(
            total=1,
            miniters=0,
            bar_format="{percentage:3.0f}% |{bar:20}| {desc}",
            disable=None,
            leave=False,
            dynamic_ncols=True,
            file=sys.stderr,
        )

    def step(self, phase: str, place: str, terms: Mapping[str, float], count: int = 1) -> None:
        """Records `count` steps of `phase`. Their time includes any evaluation since the last."""
        now = time.monotonic()
        elapsed, self._last_step = now - self._last_step, now
        self._left[phase] -= count
        self._steps[phase] += count
        if self._steps[phase] == 1:  # The first step includes compilation, so it is not timed.
            self._next_line = self._next_line or now + _FIRST_LINE_SECONDS
            return
        self._seconds[phase] += elapsed
        left = self.seconds_left(phase)
        loss = f", loss {terms['loss']:.3f}" if terms else ""
        text = f"{place}{loss}, about {duration(left)} left"
        self._bar.set_description_str(text, refresh=False)
        self._bar.update((now - self._start) / (now - self._start + left) - self._bar.n)
        if self._next_line is not None and now >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            if self._bar.disable or self._advice:
                log.info("%s", f"{text}. {self._advice}".rstrip())
            self._advice = ""

    def task(self, tasks_left: int) -> None:
        """Records a finished task. A run without phases estimates its time left from tasks."""
        now = time.monotonic()
        if not self._costs and tasks_left:
            log.info("About %s left.", duration(tasks_left * (now - self._last_step)))
            self._last_step = now

    def seconds_left(self, current: str) -> float:
        """Returns the estimated seconds left. The `current` phase must have been timed."""
        paces = {name: seconds / (self._steps[name] - 1) for name, seconds in self._seconds.items()}
        unit = paces[current] / self._costs[current]
        return sum(
            left * paces.get(name, unit * self._costs[name]) for name, left in self._left.items()
        )

    def close(self) -> None:
        """Clears the bar."""
        self._bar.close()
