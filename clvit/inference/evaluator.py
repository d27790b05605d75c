"""Runs a model over images in evaluation mode, on all devices."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Float, PyTree

from clvit.data import threads
from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples, Pixels
from clvit.data.streams import Batch, Seeds
from clvit.inference import runtime
from clvit.inference.feature_cache import FeatureCache
from clvit.models import networks
from clvit.models.classifier import Classifier
from clvit.models.layers import Features
from clvit.training import devices, feeds, progress

Rows = Float[np.ndarray, "examples width"]
_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class _Embed:
    """Embeds a batch. Equal instances share one compiled program, which closures would not."""

    model: Classifier

    def __call__(self, params: PyTree, batch: Batch) -> Features:
        is_float32 = self.model.encoder.spec.dtype == np.float32
        with jax.default_matmul_precision("highest" if is_float32 else None):
            return self.model.using(params).embed(batch["image"])


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs a model on batches of one shape, so that no image's result depends on the others."""

    model: Classifier
    transform: Transform
    batch_size: int
    cache: FeatureCache | None = None  # Caches embeddings. Only for parameters that never change.
    on_runtime: bool = False  # Whether a CPU computes the embeddings without JAX.
    cache_joined: bool = False  # Whether to cache joined embeddings, and slice out the class token.

    @property
    def embed(self) -> Callable[[PyTree, Batch], Features]:
        """Maps (params, batch) to the embeddings, which are what every head reads."""
        return _Embed(self.model)

    def in_batches(
        self,
        function: Callable[..., PyTree],
        arguments: tuple[PyTree, ...],
        examples: Examples,
        seeds: Seeds | None = None,
        augment: bool = False,
    ) -> Iterator[PyTree]:
        """Yields `function(*arguments, batch)` for all examples. It is compiled once a run."""
        is_plain = function == self.embed and not augment
        if self.on_runtime and is_plain and (engine := self._runtime(*arguments)):
            pairs = engine.stream(
                range(len(examples)), lambda k: self.transform.plain(examples.read(k))
            )
            return progress.counted((row[None] for _, row in pairs), len(examples))
        share = devices.share_of(self.batch_size)
        batches = feeds.in_order(examples, self.transform, share, seeds, augment)
        results = devices.map_batches(function, arguments, batches)
        return progress.counted(results, len(examples), self.batch_size)

    def collect(
        self,
        function: Callable[..., PyTree],
        arguments: tuple[PyTree, ...],
        examples: Examples,
        seeds: Seeds | None = None,
        augment: bool = False,
    ) -> PyTree:
        """Concatenates what `in_batches` yields, or reads the embeddings from the cache."""
        # Several hosts must run the same batches, but their caches could hold different images.
        if self.cache and function == self.embed and not (augment or devices.has_other_hosts()):
            return self._cached(self.cache, examples, *arguments)
        return devices.concatenate(self.in_batches(function, arguments, examples, seeds, augment))

    def augmented_features(self, params: PyTree, examples: Examples, seeds: Seeds) -> Rows:
        """Returns the backbone's output for one augmented view of each example."""
        return self.collect(self._features, (params,), examples, seeds, augment=True)

    def stream(
        self, replicated: PyTree, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Float[np.ndarray, " width"]]]:
        """Yields each item with its embedding. Items that `load` maps to None are skipped.

        Unlike `in_batches`, it takes a stream of unknown length, in constant memory. `replicated`
        holds the parameters, from `devices.replicate`.
        """
        share = devices.share_of(self.batch_size)
        loaded = threads.ahead(load, items, 2 * self.batch_size + 2)
        waiting = collections.deque[_Item]()

        def batches() -> Iterator[Batch]:
            while pairs := list(itertools.islice(loaded, self.batch_size)):
                waiting.extend(item for item, _ in pairs)
                rows, weight = share.rows(len(pairs))
                images = np.stack([pairs[row][1] for row in rows])
                yield devices.shard({"image": images, "weight": weight})

        for embeddings in devices.map_replicated(self.embed, (replicated,), batches()):
            yield from ((waiting.popleft(), row) for row in embeddings)

    def _cached(self, cache: FeatureCache, examples: Examples, params: PyTree) -> Rows:
        if self.cache_joined and self.model.can_join and not self.model.is_joined:
            joined = dataclasses.replace(self, model=self.model.clone(is_joined=True))
            return joined._cached(cache, examples, params)[:, : self.model.head.width].copy()
        compute = functools.partial(self.in_batches, self.embed, (params,))
        return cache.embeddings(self._setting(), runtime.without_linear(params), examples, compute)

    def _runtime(self, params: PyTree) -> runtime.Runtime | None:
        precision = np.dtype(self.model.encoder.spec.dtype).name
        return runtime.start(networks.describe(self.model), params, precision)

    def _setting(self) -> tuple[object, ...]:
        """Returns everything except the image and the parameters that affects an embedding."""
        spec, transform = self.model.encoder.spec, self.transform
        return (
            dataclasses.replace(networks.describe(self.model), columns=0),
            (transform.size, transform.eval_crop, transform.eval_stretch),
            (spec.dtype, getattr(spec, "fused_attention", False)),
            (devices.describe(), self.batch_size, self.on_runtime),
        )

    def _features(self, params: PyTree, batch: Batch) -> Features:
        return self.model.using(params).features(batch["image"])
