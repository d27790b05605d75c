"""Turns images into embeddings, with `runtime` on a CPU and with JAX otherwise."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

from clvit.data.augment.transforms import Transform
from clvit.data.examples import Pixels
from clvit.data.images import decoder
from clvit.inference import runtime
from clvit.inference.runtime import Embedding
from clvit.storage.network import Network
from clvit.storage.store import Arrays

if TYPE_CHECKING:  # JAX is imported only when needed, and a CPU may never need it.
    from clvit.models.classifier import Classifier

_ACCELERATOR_BATCH = 64
_Item = TypeVar("_Item")


class Engine(Protocol):
    """Turns pixels of the model's size into embeddings."""

    def stream(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Embedding]]: ...


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A network with its parameters, and how pictures are prepared for it.

    Attributes:
        precision: The config's `precision`.
        engine: Replaces the default engine, as `--fast` does.
    """

    network: Network
    params: Arrays
    transform: Transform
    decoding: decoder.Decoding
    precision: str = "auto"
    engine: Engine | None = None

    @functools.cached_property
    def model(self) -> "Classifier":
        """The network in Flax."""
        from clvit.models import networks

        return networks.build(self.network, self.precision)

    def pixels(self, image: decoder.Picture) -> Pixels:
        """Brings an image to the model's size, as in training."""
        return self.transform.plain(decoder.read(image, self.decoding))

    def stream(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Embedding]]:
        """Yields each item with its embedding. Items that `load` maps to None are skipped."""
        engine = self.engine or self.cpu_runtime
        return (engine.stream if engine else self.stream_by_jax)(items, load)

    def stream_by_jax(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Embedding]]:
        """Like `stream`, but always with JAX, which runs the same code as training."""
        import jax

        from clvit.inference.evaluator import Evaluator

        # On a CPU a single image already fills the cores.
        size = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
        return Evaluator(self.model, self.transform, size).stream(self._replicated, items, load)

    @functools.cached_property
    def cpu_runtime(self) -> runtime.Runtime | None:
        """The network in float32 for the CPU, or None where JAX does the work."""
        return runtime.start(self.network, self.params, self.precision)

    @functools.cached_property
    def _replicated(self) -> Arrays:
        from clvit.training import devices

        return devices.replicate(runtime.without_linear(self.params))
