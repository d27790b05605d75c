import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from clvit.data.streams import Pool, Sampling
from clvit.errors import UserError
from clvit.learners.losses import CrossEntropy, batch_mean
from clvit.learners.optimizers import Adam
from clvit.training.engine import Engine
from clvit.training.phase import FrozenPass, Phase
from tests.data.test_transforms import PLAIN
from tests.helpers import numbered_examples, same

STATE = {"params": {"head": {"w": np.ones((1, 1), "f4")}, "body": {"w": np.full((1, 1), 2, "f4")}}}


def squared_error(params, context, batch):
    """The mean of (head · body - number)² / 2, where each image shows its number."""
    errors = (params["head"]["w"] * params["body"]["w"]).sum() - batch["image"][:, 4, 4, 0]
    return batch_mean(errors**2 / 2, batch["weight"]), {}


def phase_of(examples, batch_size=10, epochs=1, **changes):
    phase = Phase(
        name="fit",
        pool=lambda state: Pool.of(numbered_examples(np.zeros(examples, int))),
        sampling=Sampling(epochs, examples, batch_size),
        trains=("head/*",),
        loss=squared_error,
        context=lambda state: {},
        optimizer=optax.sgd,
        schedule=lambda epoch: 0.1,
    )
    return dataclasses.replace(phase, **changes)


def finish(phase, engine=None):
    training = (engine or Engine(0, PLAIN, 0, 1)).start(phase, 0, STATE)
    assert list(training.steps()) == list(range(1, phase.sampling.steps + 1))
    return training


@pytest.mark.parametrize(("examples", "micro_batches"), [(10, 1), (3, 1), (1, 1), (10, 2), (3, 5)])
def test_padding_and_accumulation_change_neither_loss_nor_gradient(examples, micro_batches):
    engine = Engine(0, PLAIN, 0, 1, micro_batches)
    training, errors = finish(phase_of(examples), engine), 2 - np.arange(examples)
    assert training.read_metrics() == pytest.approx(
        {"loss": np.mean(errors**2 / 2), "grad_norm": abs(2 * errors.mean())}, rel=1e-5
    )
    assert training.params()["head"]["w"].item() == pytest.approx(1 - 0.1 * 2 * errors.mean())


def test_frozen_parameters_never_reach_the_optimiser():
    training = finish(phase_of(10, epochs=5, optimizer=Adam(weight_decay=0.1)))
    assert training.params()["body"]["w"].tobytes() == np.float32(2).tobytes()
    assert training.params()["head"]["w"].item() > 1.3
    assert list(optax.tree.get(training.carry.optimizer_state, "mu")) == ["head/w"]


def test_a_pattern_that_matches_nothing_is_a_bug():
    with pytest.raises(ValueError, match="haed"):
        finish(phase_of(10, trains=("haed/*",)))


def test_a_diverging_phase_is_stopped():
    with pytest.raises(UserError, match="NaN or infinity"):
        finish(phase_of(10, epochs=4, schedule=lambda epoch: 1e30)).read_metrics()


def test_cached_views_train_as_streamed_ones_do_and_are_made_once():
    def blur(params, context, batch):
        return {
            "image": jnp.broadcast_to(
                batch["image"].mean((1, 2), keepdims=True), batch["image"].shape
            )
        }

    phase = phase_of(13, epochs=3, frozen_pass=FrozenPass("blur", blur, views=2))
    shifting = dataclasses.replace(PLAIN, padding=3)
    roomy, cramped = (
        Engine(0, shifting, 0, token_cache_mb=1),
        Engine(0, shifting, 0, token_cache_mb=0),
    )
    cached, streamed = finish(phase, roomy), finish(phase, cramped)
    assert cached.feed.table["image"].shape[:2] == (2, 13) and streamed.feed.table is None
    assert cached.params()["head"]["w"].item() == pytest.approx(
        streamed.params()["head"]["w"].item(), rel=1e-5
    )
    assert finish(dataclasses.replace(phase, name="next"), roomy).feed.table is cached.feed.table


def test_smoothing_leaves_unseen_classes_out():
    logits, labels = jnp.array([[0.3, 2.0, -1.0, -jnp.inf]]), jnp.array([2])
    targets = optax.smooth_labels(jnp.eye(3)[labels], 0.1)
    expected = optax.softmax_cross_entropy(logits[:, :3], targets)
    np.testing.assert_allclose(CrossEntropy(0.1)(logits, labels), expected, rtol=1e-6)


def test_each_phase_starts_its_optimiser_afresh():
    engine, phase = Engine(0, PLAIN, 0, 1), phase_of(10, optimizer=optax.adam)
    first = finish(phase, engine)
    second = engine.start(phase, 1, {"params": first.params()})
    assert all(np.any(leaf) for leaf in jax.tree.leaves(first.carry.optimizer_state))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(second.carry.optimizer_state))


def with_two_sums(*fields):
    """SGD that also sums the gradients and their squares, with the state's fields in any order."""
    sums = collections.namedtuple("Sums", fields)

    def update(grads, state, params):
        grad = grads["head/w"]
        state = sums(total=state.total + grad, squares=state.squares + grad**2)
        return optax.tree.scale(-0.1, grads), state

    start = sums(*np.zeros((2, 1, 1), "f4"))
    return lambda rate: optax.GradientTransformation(lambda params: start, update)


def test_a_resumed_phase_finds_its_optimisers_leaves_by_path():
    engine = Engine(0, PLAIN, 0, 1)
    saved = finish(phase_of(10, optimizer=with_two_sums("total", "squares"))).save()
    reordered = phase_of(10, optimizer=with_two_sums("squares", "total"))
    state = engine.start(reordered, 0, STATE, 1, saved).carry.optimizer_state
    assert (state.total[0].item(), state.squares[0].item()) == pytest.approx((-5, 25))
    with pytest.raises(UserError, match="optimizer_state/0/count differs"):
        engine.start(phase_of(10, optimizer=optax.adam), 0, STATE, 1, saved)


def test_a_save_with_numbered_leaves_resumes():
    phase = phase_of(10, optimizer=optax.adam)
    done = finish(phase)
    numbered = {str(k): np.array(leaf[0]) for k, leaf in enumerate(jax.tree.leaves(done.carry))}
    assert same(Engine(0, PLAIN, 0, 1).start(phase, 0, STATE, 1, numbered).carry, done.carry)
