"""Turns pictures into embeddings, by the engine that is the faster on this machine."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from clvit.data import images
from clvit.data.examples import Pixels
from clvit.data.transforms import Transform
from clvit.inference import runtime
from clvit.inference.runtime import Embedding
from clvit.store import Arrays

if TYPE_CHECKING:  # JAX is imported only where it is used, which on a CPU may be nowhere.
    from clvit.models.classifier import Classifier
    from clvit.models.networks import Network

_ACCELERATOR_BATCH = 64
_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A network with its parameters, and how pictures are prepared for it.

    Attributes:
        precision: As the config says it.
        int8: Whether a CPU takes the dense layers' products in 8 bits.
    """

    network: "Network"
    params: Arrays
    transform: Transform
    decoding: images.Decoding
    precision: str = "auto"
    int8: bool = False

    @functools.cached_property
    def model(self) -> "Classifier":
        """The network in Flax."""
        from clvit.models import networks

        return networks.build(self.network, self.precision)

    @functools.cached_property
    def fast(self) -> "Backbone":
        """The same for `--fast`: in 8 bits, and decoding no more than the model's size needs."""
        side = round(self.transform.size / self.transform.eval_crop)
        decoding = dataclasses.replace(self.decoding, short_side=side)
        return dataclasses.replace(self, decoding=decoding, precision="auto", int8=True)

    def pixels(self, image: images.Picture) -> Pixels:
        """Brings an image to the model's size, as in training."""
        return self.transform.plain(images.read(image, self.decoding))

    def stream(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Embedding]]:
        """Yields each item with its embedding, but for those that `load` turns into None."""
        return (self._runtime.stream if self._runtime else self.stream_by_jax)(items, load)

    def stream_by_jax(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Embedding]]:
        """Does the same with the code that trains, on any machine."""
        import jax

        from clvit.inference.evaluator import Evaluator

        # On a CPU a single image already fills the cores.
        size = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
        return Evaluator(self.model, self.transform, size).stream(self._replicated, items, load)

    @functools.cached_property
    def _runtime(self) -> runtime.Runtime | None:
        return runtime.start(self.network, self.params, self.precision, self.int8)

    @functools.cached_property
    def _replicated(self) -> Arrays:
        from clvit.training import devices

        return devices.replicate(runtime.without_linear(self.params))
