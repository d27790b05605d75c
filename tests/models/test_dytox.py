"""DyTox's model and losses against the official program's values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from clvit.config import loading
from clvit.data import streams
from clvit.data.tasks import Task
from clvit.learners import Setup, losses
from clvit.learners.dytox import ByHead, DyTox
from clvit.models import classifier, networks
from tests.helpers import tiny_config
from tests.models.test_convit import ENCODER, GOLDEN, block, dense, norm

HEADS = [{"norm": norm(f"head{k}_ln"), "linear": dense(f"head{k}")} for k in range(2)]
PARAMS = {
    "encoder": ENCODER,
    "readout": {"tokens": GOLDEN["task_tokens"], "block": block("dec")},
    "head": jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1), *HEADS),
}


def learner(task_sizes, *overrides):
    sizes = ["image_size=16", "width=24", "heads=4", "depth=2", "mlp_ratio=4", "drop_path=0"]
    config = tiny_config(*(f"model.{size}" for size in sizes), *overrides)
    model = networks.build(networks.initial(config.model, sum(task_sizes)), "float32")
    return DyTox(Setup(config, model, task_sizes))


def context(task, first, seen):
    return {"task": np.int32(task), "first": np.int32(first), "seen": np.int32(seen)}


def test_all_task_tokens_in_one_pass():
    model = learner((3, 3)).setup.model.using(jax.device_put(PARAMS))
    features, _ = model.readout(jnp.asarray(GOLDEN["encoder_out"]))
    np.testing.assert_allclose(features, GOLDEN["embeddings"].reshape(5, -1), atol=1e-5)
    np.testing.assert_allclose(model.head(features), GOLDEN["logits"], atol=1e-5)


@pytest.mark.parametrize("has_teacher", [True, False])
def test_the_training_loss_with_the_new_task_in_its_slot(monkeypatch, has_teacher):
    dytox, model = learner((3, 3)), classifier.Classifier
    taught = jnp.pad(GOLDEN["teacher_logits"], ((0, 0), (0, 3)), constant_values=-jnp.inf)
    monkeypatch.setattr(model, "__call__", lambda *_: (taught, None))
    monkeypatch.setattr(model, "encode", lambda *_: jnp.asarray(GOLDEN["encoder_out"]))
    bank = jax.tree.map(np.copy, PARAMS)
    for leaf in jax.tree.leaves(bank["head"]):
        leaf[..., leaf.shape[-1] // 2 :] = 9
    bank["readout"]["tokens"][1] = 9
    divergence = {"norm": norm("div_ln"), "linear": dense("div")}
    slot = {"token": GOLDEN["task_tokens"][1:], "head": HEADS[1], "divergence": divergence}
    batch = {"image": None, "seed": None, "label": GOLDEN["labels"], "weight": jnp.ones(5)}
    loss, terms = dytox.loss(
        jax.device_put(bank | {"slot": slot}),
        context(1, 3, 6) | ({"teacher": PARAMS} if has_teacher else {}),
        batch,
    )
    expected = {"bce": GOLDEN["loss_bce"], "divergence": GOLDEN["loss_div"]}
    total = expected["bce"] + 0.1 * expected["divergence"]
    if has_teacher:
        expected["distillation"], total = GOLDEN["loss_kd"], GOLDEN["loss_total"]
    assert terms.keys() == expected.keys()
    np.testing.assert_allclose([*terms.values(), loss], [*expected.values(), total], atol=1e-5)


def test_mixup_targets_and_terms():
    dytox = learner((3, 3, 3, 3), "dytox.mixup=0.8")  # The fourth task is yet to come.
    batch = {"image": np.zeros((4, 1, 1, 3), np.uint8), "label": GOLDEN["mix_labels"]}
    mixed = streams.mixed(batch, np.arange(4), streams.mixup_partners(4, 1), np.full(4, 0.3))
    targets = dytox.targets(context(2, 6, 9), mixed)
    np.testing.assert_allclose(targets.classes[:, :9], GOLDEN["mix_targets"], atol=1e-6)

    def padded(logits):
        return jnp.pad(logits, ((0, 0), (0, 12 - logits.shape[1])), constant_values=-jnp.inf)

    outputs = ByHead(padded(GOLDEN["mix_logits"]), jnp.asarray(GOLDEN["mix_div_logits"]))
    bce, divergence = (
        losses.binary_cross_entropy(*pair) for pair in zip(outputs, targets, strict=True)
    )
    distillation = losses.logit_distillation(outputs.classes, padded(GOLDEN["mix_teacher_logits"]))
    terms = [bce.mean() / 3, distillation.mean() * 2 / 3, divergence.mean() / 10]
    np.testing.assert_allclose(terms, GOLDEN["mix_terms"], atol=1e-5)


def test_mixup_pairs_each_shard_with_its_own_reverse():
    batch = {"image": np.arange(0, 60, 10, np.uint8).reshape(6, 1, 1, 1), "label": np.arange(6)}
    mixed = streams.mixed(
        batch, np.arange(6), streams.mixup_partners(6, 2), np.tile([0.75, 0.5], 3)
    )
    assert mixed["other_label"].tolist() == [4, 5, 2, 3, 0, 1]
    assert mixed["image"].ravel().tolist() == [10, 30, 20, 30, 30, 30]


def test_uneven_tasks_get_their_own_targets():
    targets = learner((5, 2, 1)).targets(context(1, 5, 7), {"label": np.array([4, 5, 6])})
    assert targets.classes.argmax(1).tolist() == [4, 5, 6]
    assert targets.divergence.argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("config", "tasks", "size", "count", "divergence"),
    [
        ("hc2d_cifar", 1, 10, 10_688_566, 5_003),
        ("hc2d_cifar", 10, 10, 10_733_584, 5_003),
        ("hc2d_cifar", 20, 5, 10_745_104, 3_078),
        ("hc2d_cifar", 50, 2, 10_779_664, 1_923),
        ("hc2d_imagenet100", 10, 10, 11_060_752, 5_003),
    ],
)
def test_parameter_counts(config, tasks, size, count, divergence):
    config = loading.load(config, {}).config
    base = networks.build(networks.initial(config.model, tasks * size), "float32")
    dytox = DyTox(Setup(config, base, (size,) * tasks))
    pixels = np.zeros((1, base.image_size, base.image_size, 3), np.uint8)
    shapes = jax.eval_shape(dytox.setup.model.init, jax.random.key(0), pixels, 1)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count
    (open_slot,) = dytox.prepare(dataclasses.make_dataclass("Task", ["index"])(1))
    slot = open_slot({"params": {}})["params"]["slot"]
    assert sum(leaf.size for leaf in jax.tree.leaves(slot["divergence"])) == divergence


def test_a_step_leaves_out_tokens_of_tasks_that_have_not_begun_and_loses_nothing():
    dytox = learner((1,) * 32, "model.depth=1", "model.drop_path=0.3")
    tasks = [Task(k, range(k, k + 1), (), None, None, ()) for k in (0, 9, 10, 29, 30, 2)]
    assert [dytox.class_tokens(dytox.context(task)) for task in tasks] == [10, 10, 30, 30, 32, 10]

    state = {"params": classifier.initial_params(dytox.setup.model, 0)}
    state = dytox.prepare(tasks[-1])[0](state)
    image = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    batch = {"image": image, "seed": np.uint32([5, 6, 7]), "label": np.arange(3)}
    step = jax.jit(jax.value_and_grad(dytox.loss, has_aux=True))
    few, every = (
        jax.tree.leaves(
            step(state["params"], own | dytox.teachers(state), batch | {"weight": np.ones(3)})
        )
        for own in (dytox.context(tasks[-1]), context(2, 2, 3))
    )
    for ours, expected in zip(few, every, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)
