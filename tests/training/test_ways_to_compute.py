"""What saves time or memory changes no result, and the steps lower for accelerators."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from clvit import hardware
from clvit.data import tasks
from clvit.inference.surveys import Survey, merge_surveys
from clvit.models import classifier, self_attention
from clvit.runs.plan import make_plan
from clvit.runs.scoring import Scorer
from clvit.training import devices
from clvit.training.checkpoints import Checkpoints
from clvit.training.phase import Phase
from clvit.training.step import compile_step, join_params
from tests.helpers import TINY, TINY_VIT, numbered_examples, tiny_config

DYTOX = TINY, "method=dytox_hc2d", "train.weight_decay=0.1"


def second_task(runner, run, *overrides, fused=False):
    """Yields each phase of the run's second task, started under other settings."""
    plan = make_plan(tiny_config(*run[1:], *overrides, spec=run[0]))
    plan = plan.with_fused_attention() if fused else plan
    for stage in plan.stages(tasks.cut(plan.dataset, plan.setup.task_sizes))[1]:
        if isinstance(stage, Phase):
            yield plan.setup.engine().start(stage, 1, runner(*run)[2][1, stage.name])


def gradients(training):
    phase, (frozen, batch) = training.phase, jax.device_put((training.frozen, training.feed(0)))

    def loss(trained, context):
        return phase.loss(join_params(trained, frozen), context, batch)

    differentiate = jax.jit(phase.differentiate, static_argnums=0)
    arguments = loss, devices.unreplicate(training.carry.trained), training.context
    return jax.tree.leaves(differentiate(*arguments)), str(differentiate.trace(*arguments).jaxpr)


@pytest.mark.parametrize("run", [(TINY,), (TINY_VIT,)], ids=["convit", "arcl"])
def test_remat_gives_the_same_gradients(runner, run):
    (plain, before), (ours, after) = (
        gradients(next(second_task(runner, run, f"remat={remat}"))) for remat in (False, True)
    )
    assert after.count("dot_general") > before.count("dot_general")
    for one, other in zip(ours, plain, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


@pytest.mark.parametrize("run", [(TINY,), (TINY_VIT,)], ids=["convit", "arcl"])
def test_an_accelerators_flat_gradient_gives_the_same_step(runner, run):
    found = []
    for platform in ("cpu", "gpu"):
        compile_step.cache_clear()
        with hardware.assuming(platform):
            training = next(second_task(runner, run, "precision=float32", "micro_batches=2"))
            training.take(training.feed(0))
            found.append((training.read_metrics(), training.save()["optimizer_state"]))
    compile_step.cache_clear()
    for one, other in zip(*map(jax.tree.leaves, found), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("tokens", [5, 6])
def test_the_fused_kernels_padding_is_not_attended_to(tokens):
    q, k, v = jnp.asarray(np.random.default_rng(0).normal(size=(3, 2, tokens, 2, 8)))
    expected = jax.nn.dot_product_attention(q, k, v)
    np.testing.assert_allclose(self_attention.fused(q, k, v), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["query", "key"])
def test_fused_attention_in_the_paired_backward_pass(runner, axis):
    options = "precision=bfloat16", f"arcl.axis={axis}"
    (plain, before), (ours, after) = (
        gradients(next(second_task(runner, (TINY_VIT,), *options, fused=fused)))
        for fused in (False, True)
    )
    assert "[12,18," in after and "[12,18," not in before  # The 17 tokens, padded.
    for one, other in zip(ours, plain, strict=True):
        assert np.linalg.norm(one - other) <= 0.05 * np.linalg.norm(other)


@pytest.mark.slow
@pytest.mark.parametrize("run", [(TINY,), DYTOX, (TINY_VIT,)], ids=["hc2d", "dytox_hc2d", "arcl"])
def test_every_step_lowers_for_cuda_and_tpu(runner, run):
    for training in second_task(runner, run, "precision=bfloat16"):
        constants = devices.replicate((training.frozen, training.context, np.float32(0)))
        arguments = training.carry, *constants, devices.shard(training.feed(0))
        export = jax.export.export(jax.jit(training.take_step.mapped), platforms=("cuda", "tpu"))
        exported = export(*arguments)
        assert exported.nr_devices == 4
        assert "all_reduce" in exported.mlir_module() and "bf16" in exported.mlir_module()


def test_masks_and_statistics_come_from_one_forward_pass(runner):
    plan = make_plan(tiny_config(spec=TINY_VIT))
    task = tasks.cut(plan.dataset, plan.setup.task_sizes)[0]
    (both,) = (stage for stage in plan.stages([task])[0] if isinstance(stage, Survey))
    params = classifier.initial_params(plan.setup.model, 0, plan.pretrained)
    batch = {"image": np.zeros((2, 16, 16, 3), "u1"), "seed": np.zeros(2, "u4")}

    def products(measure):
        return jax.jit(measure).lower(params, batch).compile().as_text().count(" dot(")

    masks, features = products(both.measure.first), products(both.measure.second)
    assert features >= 10 and products(both.measure) < masks + 0.7 * features


def test_only_neighbours_on_the_same_images_share_a_pass():
    ours, others = (Survey("", None, numbered_examples([0]), None, None) for _ in range(2))
    seeded = dataclasses.replace(ours, seed=1)
    assert len(merge_surveys([seeded, ours, ours])) == 1
    for stages in ([ours, others], [ours, print, ours], [ours, seeded]):
        assert merge_surveys(stages) == stages


def test_a_frozen_backbone_reads_each_test_image_once(runner):
    options = "method=frozen", "head=discriminant"
    plan = make_plan(tiny_config(*options, "data.feature_cache_mb=0", spec=TINY_VIT))
    state = Checkpoints(runner(TINY_VIT, *options)[1]).restore()[1]
    test, read, frozen = plan.dataset.test, [], Scorer(plan.setup)
    counted = dataclasses.replace(test, read=lambda i: read.append(i) or test.read(i))
    cut = tasks.cut(dataclasses.replace(plan.dataset, test=counted), plan.setup.task_sizes)
    scores = [frozen.score(state, cut[:seen]) for seen in (1, 2, 3)]
    assert len(read) == 3 * 2 * 12  # Each task's 14 images, in two batches that are padded to 12.
    plain = Scorer(dataclasses.replace(plan.setup, is_frozen=False))
    assert scores == [plain.score(state, cut[:seen]) for seen in (1, 2, 3)]
