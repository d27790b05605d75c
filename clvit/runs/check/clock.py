"""A clock that stands still while JAX compiles."""

import time
from typing import Any

import jax


class Clock:
    """A clock that stops while JAX traces or compiles. It works only inside its `with` block."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> "Clock":
        jax.monitoring.register_event_time_span_listener(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)

    def __call__(self) -> float:
        return time.perf_counter() - self.compiling()

    def compiling(self) -> float:
        """Returns the seconds spent tracing and compiling so far."""
        return sum(end - start for start, end in self._spans)

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            # Drop nested spans: this one includes the tracing of the functions that it calls.
            while self._spans and self._spans[-1][0] >= start_time:
                self._spans.pop()
            self._spans.append((start_time, end_time))
