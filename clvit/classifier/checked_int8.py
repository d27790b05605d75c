"""`--fast`: embeds images in 8 bits, but only while that is seen to agree with float32.

The first images are answered in float32, and then run in 8 bits too. That shows whether this model
may use 8 bits on these images, and how far its logits move. From then on, an image whose two best
classes are so close that rounding could swap them is run again in float32.
"""

import collections
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from clvit.classifier import agreement
from clvit.data import threads
from clvit.data.examples import Pixels
from clvit.inference import runtime
from clvit.inference.backbone import Backbone
from clvit.inference.runtime import Embedding, Runtime

log = logging.getLogger(__name__)

FIRST_IMAGES = 8
CHECK_EVERY = 100  # Later images may be of another kind than the first.
_RIVALS = 2  # How many runners-up are used to measure the error of a lead.
_SAFETY = 1.5  # A lead is trusted if it is this many times the root mean square of that error.

_Item = TypeVar("_Item")


class _Embedded(NamedTuple):
    pixels: Pixels
    in_8_bits: Embedding | None
    exact: Embedding | None


class CheckedInt8:
    """An engine for a `Backbone`. Several threads may stream through it at once."""

    def __init__(
        self,
        backbone: Backbone,
        exact: Runtime,
        logits: Callable[[np.ndarray], np.ndarray],
        answer: Callable[[Embedding], agreement.Answer],
    ):
        self._backbone, self._exact, self._logits, self._answer = backbone, exact, logits, answer
        self._first: list[tuple[Pixels, Embedding]] = []
        self._checks = collections.deque[tuple[Embedding, Embedding]](maxlen=FIRST_IMAGES)
        self._int8: Runtime | None = None  # It is started only once the first images are in.
        self._least_lead, self._has_failed = np.inf, False
        self._count, self._lock = itertools.count(1), threading.Lock()

    def stream(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Embedding]]:
        """Yields each item with its embedding, but for those that `load` turns into None."""
        rest, cores, at_once = runtime.shared_out(items)

        def exactly(item: _Item) -> tuple[Pixels, Embedding] | None:
            pixels = load(item)
            return None if pixels is None else (pixels, self._exact.embed(pixels, cores))

        def quickly(entry: tuple[_Item, bool]) -> _Embedded | None:
            pixels = load(entry[0])
            return None if pixels is None else self._embedded(pixels, cores, is_checked=entry[1])

        while some := [*itertools.islice(rest, self._images_lacking())]:
            for item, (pixels, exact) in threads.ahead(exactly, some, at_once):
                self._first.append((pixels, exact))
                yield item, exact
        if not (some := [*itertools.islice(rest, 1)]):
            return
        self._start(cores, at_once)
        marked = (
            (item, next(self._count) % CHECK_EVERY == 0) for item in itertools.chain(some, rest)
        )
        for (item, is_checked), found in threads.ahead(quickly, marked, at_once):
            yield item, self._chosen(found, cores, is_checked)

    def _images_lacking(self) -> int:
        return 0 if self._int8 else max(FIRST_IMAGES - len(self._first), 0)

    def _start(self, cores: int, at_once: int) -> None:
        """Runs the first images in 8 bits, and measures the error."""
        with self._lock:
            if self._int8:
                return
            int8 = Runtime(self._backbone.network, self._backbone.params, int8=True)
            found = threads.ahead(lambda one: int8.embed(one[0], cores), self._first[:], at_once)
            self._checks.extend((exact, rounded) for (_, exact), rounded in found)
            errors = [self._errors_of_lead(*pair) for pair in self._checks]
            self._least_lead = _SAFETY * np.sqrt(np.mean(np.square(errors)))
            self._judge()
            self._int8, self._first = int8, []

    def _embedded(self, pixels: Pixels, cores: int, is_checked: bool) -> _Embedded:
        if self._has_failed or not self._int8:
            return _Embedded(pixels, None, self._exact.embed(pixels, cores))
        rounded = self._int8.embed(pixels, cores)
        logits = np.sort(self._logits(rounded[None])[0])
        is_clear = np.ptp(logits[-2:]) >= self._least_lead  # It is false for a NaN.
        exact = None if is_clear and not is_checked else self._exact.embed(pixels, cores)
        return _Embedded(pixels, rounded, exact)

    def _chosen(self, found: _Embedded, cores: int, is_checked: bool) -> Embedding:
        """Returns the embedding to answer with. Images come here in their order."""
        if found.exact is not None:
            if is_checked and found.in_8_bits is not None:
                with self._lock:
                    self._checks.append((found.exact, found.in_8_bits))
                    self._judge()
            return found.exact
        if self._has_failed or found.in_8_bits is None:  # It was under way when a check failed.
            return self._exact.embed(found.pixels, cores)
        return found.in_8_bits

    def _errors_of_lead(self, exact: Embedding, rounded: Embedding) -> Float[np.ndarray, " rivals"]:
        """Returns how far 8 bits move the best class's logit against those of its rivals."""
        ours, theirs = self._logits(np.stack([exact, rounded]))
        moved = (theirs - ours)[np.argsort(-ours)[: 1 + _RIVALS]]
        return moved[1:] - moved[0] if len(moved) > 1 else np.zeros(1)

    def _judge(self) -> None:
        pairs = ((self._answer(exact), self._answer(rounded)) for exact, rounded in self._checks)
        found = agreement.compare("On the last images checked", pairs)
        if not (found.is_close or self._has_failed):
            self._has_failed = True
            log.warning(
                "8 bits do not agree with float32 for this model and these images, so --fast goes "
                "on in float32. %s",
                found,
            )
