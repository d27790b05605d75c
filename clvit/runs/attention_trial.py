"""Tries cuDNN's attention, and keeps it only if it agrees with the plain routine and is faster."""

import functools
import logging
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from clvit import hardware
from clvit.data.examples import Examples
from clvit.data.streams import Batch
from clvit.learners.base import Setup
from clvit.models import classifier
from clvit.models.classifier import Classifier
from clvit.training import devices, feeds
from clvit.training.phase import FlatParams
from clvit.training.step import join_params, split_params

log = logging.getLogger(__name__)

_TOLERANCE = 0.05  # Relative. Both routines round to bfloat16, but in different places.
_TIMINGS = 5


def is_possible(setup: Setup) -> bool:
    """Whether the config allows cuDNN's attention, and the model and the device can take it."""
    is_bfloat16 = setup.model.encoder.spec.dtype == jnp.bfloat16
    suits = is_bfloat16 and bool(setup.model.qkv_kernels) and hardware.platform() == "gpu"
    return setup.config.fused_attention and suits


def prefers_fused(setup: Setup, params: PyTree, examples: Examples) -> bool:
    """Compares the features and their gradients on the first batch. All hosts get one answer."""
    evaluator = setup.evaluator
    share = devices.share_of(evaluator.batch_size)
    batch = next(feeds.in_order(examples, evaluator.transform, share))
    arguments = *devices.replicate(split_params(params, setup.model.qkv_kernels)), batch
    try:
        (expected, plain_seconds), (found, seconds) = (
            _measured(classifier.with_spec(setup.model, fused_attention=is_fused), arguments)
            for is_fused in (False, True)
        )
    except (RuntimeError, NotImplementedError, ValueError) as error:  # cuDNN refuses some shapes.
        verdict, is_better = f"could not be tried ({str(error).splitlines()[0]})", False
    else:
        error_of = np.max([_error(*pair) for pair in zip(found, expected, strict=True)])
        verdict = f"differs by {error_of:.1e} and takes {seconds / plain_seconds:.2f} times as long"
        is_better = bool(error_of <= _TOLERANCE and seconds < plain_seconds)
    is_better = bool(devices.from_all_hosts(np.array([is_better])).all())
    log.info("cuDNN's attention %s, so it is %s.", verdict, "used" if is_better else "not used")
    return is_better


def _measured(model: Classifier, arguments: tuple[PyTree, ...]) -> tuple[PyTree, float]:
    """Returns the first device's features and gradients, and the least time that they took."""
    program = devices.Program(functools.partial(_features_and_gradients, model))
    results = devices.unreplicate(program(*arguments))
    times = timeit.repeat(
        lambda: jax.block_until_ready(program(*arguments)), number=1, repeat=_TIMINGS
    )
    return results, min(times)


def _features_and_gradients(
    model: Classifier, kernels: FlatParams, others: FlatParams, batch: Batch
) -> tuple[Array, FlatParams]:
    features, backward = jax.vjp(
        lambda kernels: model.using(join_params(kernels, others)).features(batch["image"]), kernels
    )
    return features, backward(jax.random.normal(jax.random.key(0), features.shape))[0]


def _error(found: PyTree, expected: PyTree) -> float:
    return float(optax.tree.norm(optax.tree.sub(found, expected)) / optax.tree.norm(expected))
