"""Embeds images with ONNX Runtime or OpenVINO, which on a CPU are faster than XLA.

A network's graph is translated once and kept in the cache, without its weights. From then on
nothing here imports JAX.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from jaxtyping import Float

from clvit.data import threads
from clvit.data.examples import Pixels
from clvit.errors import UserError
from clvit.inference.graphs import nodes, sessions
from clvit.storage import files, provenance, trees
from clvit.storage.network import Network
from clvit.storage.store import Arrays

Embedding = Float[np.ndarray, " width"]
_Item = TypeVar("_Item")
_Run = Callable[[np.ndarray], np.ndarray]
_CODE = ("clvit/inference", "clvit/models")  # The packages whose source affects a graph.


class Runtime:
    """A network and its parameters, ready for the CPU."""

    def __init__(self, network: Network, params: Arrays, int8: bool = False):
        self._weights = trees.flattened(without_linear(params))
        self._library, self._int8 = library(), int8
        kept = _kept_graphs(network, self._weights, int8, self._library)
        header, _, graphs = kept.partition(b"\n")
        length, self._needed = json.loads(header)
        self._preparation, self._graph = graphs[:length], graphs[length:]
        self._sessions: dict[tuple[int, int], _Run] = {}
        self._starting = threading.Lock()

    def stream(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Embedding]]:
        """Yields each item with its embedding. Items that `load` maps to None are skipped."""
        items, cores, at_once = shared_out(items)

        def work(item: _Item) -> Embedding | None:
            return None if (pixels := load(item)) is None else self.embed(pixels, cores)

        return threads.ahead(work, items, at_once)

    def embed(self, pixels: Pixels, cores: int) -> Embedding:
        """Embeds one image with that many cores. Several threads may call it at once."""
        key = os.getpid(), cores  # A forked process lacks the threads of its parent's session.
        with self._starting:
            if key not in self._sessions:
                self._sessions[key] = self._start(cores)
        return self._sessions[key](pixels[None])[0]

    def _start(self, cores: int) -> _Run:
        prepared = sessions.run_once(self._preparation, self._weights) if self._preparation else {}
        arrays = self._weights | prepared
        needed = {name: arrays[name] for name in self._needed}
        if self._library == "openvino":
            from clvit.inference.graphs import openvino_sessions

            return openvino_sessions.start(self._graph, needed, cores, is_exact=not self._int8)
        session = sessions.start(self._graph, needed, cores)
        return lambda pixels: session.run(None, {"pixels": pixels})[0]


def library() -> str:
    """Returns the one that CLVIT_CPU_ENGINE names, or else OpenVINO if an x86 machine has it."""
    has_openvino = importlib.util.find_spec("openvino") is not None
    default = "openvino" if has_openvino and platform.machine() == "x86_64" else "onnxruntime"
    name = os.environ.get("CLVIT_CPU_ENGINE") or default
    if name not in ("onnxruntime", "openvino"):
        raise UserError(f"CLVIT_CPU_ENGINE must be onnxruntime or openvino, not {name!r}.")
    if name == "openvino" and not has_openvino:
        raise UserError("CLVIT_CPU_ENGINE=openvino needs OpenVINO: pip install openvino")
    return name


def shared_out(items: Iterable[_Item]) -> tuple[Iterator[_Item], int, int]:
    """Returns the items, the cores for each item, and the number of items to keep in flight.

    Each core decodes and embeds an image of its own, and so never waits for another core.
    Only if there are too few images for that do the cores share one.
    """
    rest, cores = iter(items), threads.cores()
    first = [*itertools.islice(rest, cores)]
    every = itertools.chain(first, rest)
    return (every, cores, 1) if 2 * len(first) <= cores else (every, 1, 4 * cores)


def start(network: Network, params: Arrays, precision: str) -> Runtime | None:
    """Returns the runtime, or None where JAX must do the work."""
    if precision == "bfloat16" or _has_accelerator():
        return None
    try:
        return Runtime(network, params)
    except nodes.Untranslatable:  # A backbone of the user's own may need any of JAX's primitives.
        return None


def embedding(network: Network, params: Arrays, pixels: nodes.Node | None = None) -> nodes.Node:
    """Translates the network's embedding of `pixels`, or of an input of that name, in float32."""
    from clvit.inference.graphs.translation import translate
    from clvit.models import networks

    model = networks.build(network, "float32")
    return translate(
        lambda weights, image: model.using(trees.nested(weights)).embed(image[None])[0],
        trees.flattened(without_linear(params)),
        pixels or nodes.given("pixels", (model.image_size, model.image_size, 3), np.uint8),
    )


def without_linear(params: Arrays) -> Arrays:
    """Drops the head's linear layer, which no embedding needs and which grows with the classes."""
    head = {name: part for name, part in params.get("head", {}).items() if name != "linear"}
    return params | {"head": head}


def _kept_graphs(network: Network, weights: Arrays, int8: bool, library: str) -> bytes:
    """Returns what `_graphs` does, from the cache if it is there."""
    kinds = {name: f"{leaf.dtype}{leaf.shape}" for name, leaf in weights.items()}
    described = dataclasses.asdict(network) | {"columns": 0}
    code = provenance.code_sha256(_CODE)
    about = json.dumps([described, kinds, int8, library, code], sort_keys=True)
    path = files.cache_dir() / "graphs" / hashlib.sha256(about.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum shows any damage.
        return zlib.decompress(path.read_bytes())
    graph = _graphs(network, weights, int8, library)
    with contextlib.suppress(OSError):  # Without a cache it only starts more slowly.
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(path, zlib.compress(graph))
    return graph


def _graphs(network: Network, weights: Arrays, int8: bool, library: str) -> bytes:
    """Returns what `writing.in_two_steps` does, as a line of JSON and then both graphs."""
    from clvit.inference.graphs import fusions, quantising, writing

    output, on_openvino = embedding(network, trees.nested(weights)), library == "openvino"
    if not on_openvino:  # OpenVINO fuses the attention by itself.
        output = fusions.with_attention_kernel(output)
    if int8:
        output = quantising.in_8_bits(output, is_static=on_openvino)
    preparation, graph, needed = writing.in_two_steps({"embedding": output}, on_openvino)
    return json.dumps([len(preparation), needed]).encode() + b"\n" + preparation + graph


def _has_accelerator() -> bool:
    """Avoids importing JAX unless an accelerator plug-in is installed."""
    if "jax" not in sys.modules:
        has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
        if os.environ.get("JAX_PLATFORMS") == "cpu" or not (
            has_plugin or importlib.metadata.entry_points(group="jax_plugins")
        ):
            return False
    import jax

    return jax.default_backend() != "cpu"
