"""What each rival that trains a pretrained ViT promises, in a tiny run of three tasks."""

import functools
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from scipy.special import log_softmax

import clvit
from clvit.classifier import saved
from clvit.config import checks, load_config, loading
from clvit.errors import UserError
from clvit.learners.rivals import layer_inputs
from clvit.runs import experiment
from clvit.runs.plan import make_plan
from clvit.training.engine import Engine
from clvit.training.step import split_params
from tests.helpers import ROOT, arrays_of, same
from tests.small_models import probabilities, write_digits

TINY = {
    "model.weights": str(ROOT / "tests/golden/vit/dinov2"),
    "model.image_size": "16",
    "data.source": "digits",
    "data.class_order": "3,0,4,1,7,6",
    "data.num_tasks": "3",
    "data.train_per_class": "9",
    "data.test_per_class": "4",
    "batch_size": "10",
    "train.learning_rate": "0.02",
    "train.head_rate_factor": "2",
    "measure.drift": "false",
    "heads.align_epochs": "1",
    "l2p.length": "2",
    "dualprompt.shared_layers": "0",
    "dualprompt.task_layers": "0",
    "coda_prompt.layers": "0",
    "coda_prompt.components": "3",
    "inflora.rank": "2",
    "sd_lora.rank": "2",
}
WIDTH, QKV = 16, "encoder/block0/qkv_kernel"


def tiny(name, **overrides):
    return loading.overridden(load_config(f"{name}:quick"), TINY | overrides)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    """Runs a rival once. Each task's phase comes with the state that it starts from."""

    @functools.cache
    def run(name):
        # Their tests need a gradient in the backbone at the first step, which a head of 0 stops.
        own = {"train.head_start": "random"} if name in ("l2p", "e2_lora") else {}
        plan, folder = make_plan(tiny(name, **own)), tmp_path_factory.mktemp(name)
        phases, starts, start = [], [], Engine.start

        def spy(engine, phase, task, state, *arguments):
            phases.append(phase), starts.append(state)
            return start(engine, phase, task, state, *arguments)

        with (
            mock.patch.object(Engine, "start", spy),
            mock.patch.object(experiment, "make_plan", lambda config: plan),
        ):
            experiment.run(plan.setup.config, folder)
        final = arrays_of(saved.load(folder))
        return SimpleNamespace(plan=plan, phases=phases, starts=starts, final=final)

    return run


def leaf(state, path):
    return split_params(state["params"], (path,))[0][path]


def changed(run):
    """Returns the paths of the pretrained parameters that the run changed."""
    before, after = (
        split_params(params, ("*",))[0]
        for params in (run.plan.pretrained.params, run.final["params"])
    )
    return {path for path in before if not np.array_equal(before[path], after[path])}


def batch_of(run, positions):
    train, transform = run.plan.dataset.train, run.plan.setup.evaluator.transform
    images = np.stack([transform.plain(train.read(position)) for position in positions])
    weight = np.ones(len(images), "f4")
    return {"image": images, "label": train.labels[positions], "weight": weight, "seed": None}


def of_task(run, task):
    return np.flatnonzero(run.plan.dataset.train.labels // 2 == task)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["slca", "l2p", "dualprompt", "coda_prompt", "inflora", "sd_lora", "e2_lora"]
)
def test_one_compiled_step_serves_every_task(run_of, name):
    run = run_of(name)
    steps = [
        (
            phase.loss,
            phase.optimizer,
            jax.tree.map(np.shape, (state["params"], phase.context(state))),
        )
        for phase, state in zip(run.phases, run.starts, strict=True)
    ]
    assert steps[1] == steps[2] and (steps[0] == steps[1]) == (name != "e2_lora")


@pytest.mark.slow
def test_slca_aligns_a_copy_of_the_head_and_nothing_else(run_of):
    run = run_of("slca")
    assert (leaf(run.starts[0], "readout/norm/scale") == 1).all() and QKV in changed(run)
    trained = [leaf(state, "head/linear/kernel")[:, :2] for state in (run.starts[1], run.final)]
    assert same(*trained) and not same(run.final["heads"]["aligned"]["kernel"][:, :2], trained[0])


@pytest.mark.slow
def test_l2p_sends_no_gradient_to_what_an_image_did_not_pick(run_of):
    run = run_of("l2p")
    phase, state, batch = run.phases[1], run.starts[1], batch_of(run, of_task(run, 1)[:1])
    gradient = jax.jit(jax.grad(lambda params: phase.loss(params, phase.context(state), batch)[0]))
    pool = gradient(state["params"])["encoder"]["adapters"]["pool"]
    has_key, has_prompt = pool["keys"].any(axis=1), pool["prompts"].any(axis=(1, 2))
    assert has_key.sum() == 4 and same(has_key, has_prompt) and not changed(run)


@pytest.mark.slow
def test_dualprompt_starts_from_the_last_prefix_and_leaves_earlier_ones_alone(run_of):
    run = run_of("dualprompt")
    for name in ("keys", "prefixes"):
        path = f"encoder/adapters/task_prefixes/{name}"
        before, after = leaf(run.starts[2], path), leaf(run.final, path)
        assert same(before[:2], after[:2]) and before[:2].all() and not before[2].any()
        assert not same(after[2], leaf(run.starts[2], f"own/{name}")) and after[2].all()
    assert same(leaf(run.starts[2], "own/prefixes"), before[1])
    shared = [leaf(state, "encoder/block0/adapters/prefix/key") for state in run.starts]
    assert not same(*shared[1:]) and not changed(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keys", "masks", "prefixes"])
def test_coda_prompts_components_start_orthonormal_and_never_change_later(run_of, name):
    run, path = run_of("coda_prompt"), f"encoder/adapters/components/{name}"
    old, new = leaf(run.starts[2], path)[:2], leaf(run.starts[2], f"own/{name}").reshape(3, -1)
    np.testing.assert_allclose(new @ new.T, np.eye(3), atol=1e-5)
    np.testing.assert_allclose(new @ old.reshape(6, -1).T, 0, atol=1e-5)
    final = leaf(run.final, path)
    assert old.all() and same(final[:2], old) and not same(final[2].reshape(3, -1), new)
    assert not changed(run)


@pytest.mark.slow
def test_infloras_update_leaves_the_output_for_used_inputs_as_it_was(run_of):
    run = run_of("inflora")
    used, change = run.starts[2]["inflora"]["0"], leaf(run.final, QKV) - leaf(run.starts[2], QKV)
    assert used.size and abs(change).max() > 1e-3 and not change[:, :WIDTH].any()
    np.testing.assert_allclose(used.T @ change, 0, atol=1e-6)
    assert np.linalg.matrix_rank(change, 1e-5) == 2
    assert changed(run) == {*run.plan.setup.model.qkv_kernels}


@pytest.mark.slow
def test_a_layers_moments_are_those_of_its_tokens_without_the_padding(run_of):
    run, positions = run_of("inflora"), np.arange(13)
    setup, params = run.plan.setup, run.final["params"]
    pixels = batch_of(run, positions)["image"]
    tokens = jax.jit(lambda params: setup.model.using(params).encode(pixels))(params)
    x, norm = np.array(tokens, float).reshape(-1, WIDTH), params["readout"]["block"]["norm1"]
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    x = x * norm["scale"] + norm["bias"]
    examples = run.plan.dataset.train.take(positions)
    found = layer_inputs.moments(setup.evaluator, params, examples, (layer_inputs.QKV,))
    last = found["readout/block/qkv_kernel"]
    np.testing.assert_allclose(last.second, x.T @ x / len(x), atol=1e-4)
    np.testing.assert_allclose(last.covariance, np.cov(x.T, bias=True), atol=1e-4)


@pytest.mark.slow
def test_sd_loras_weight_ignores_the_scale_of_an_earlier_pair(run_of):
    run = run_of("sd_lora")
    state, rng, learner = run.starts[2], np.random.default_rng(0), run.plan.learner
    assert (leaf(state, "own/sizes") == np.float32(0.8)).all()
    own = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f4"), state["params"]["own"])
    kept = state["sd_lora"]

    def update(down, up):
        query, value = down[0] @ up[0], down[1] @ up[1]
        return np.hstack([query, 0 * query, value])

    expected = run.plan.pretrained.params["encoder"]["block0"]["qkv_kernel"].astype(float)
    expected += own["sizes"][2] * update(own["pair"]["down"][0], own["pair"]["up"][0])
    for task in range(2):
        factors = (kept["pairs"][name][task, 0] for name in ("down", "up"))
        units = (x / np.linalg.norm(x, axis=(1, 2), keepdims=True) for x in factors)
        expected += own["sizes"][task] * update(*units)
    scaled = {
        "pairs": kept["pairs"] | {"up": 8 * kept["pairs"]["up"]},
        "weights": kept["weights"] / 8,
    }
    for earlier in (kept, scaled):
        merged = jax.jit(learner.merged_params)(
            state["params"] | {"own": own}, {"kept": earlier, "task": 2}
        )
        np.testing.assert_allclose(leaf({"params": merged}, QKV), expected, atol=1e-5)
    assert same(*(one["sd_lora"]["pairs"]["up"][:2] for one in (state, run.final)))


@pytest.mark.slow
@pytest.mark.parametrize("path", [QKV, "readout/block/mlp/up/kernel"])
def test_e2_loras_ranks_are_all_that_was_added_and_a_task_moves_only_free_ones(run_of, path):
    run, name = run_of("e2_lora"), path.replace("/", "_")
    layer, start = run.final["e2_lora"][name], run.starts[2]["e2_lora"][name]
    added = leaf(run.final, path) - leaf({"params": run.plan.pretrained.params}, path)
    np.testing.assert_allclose(added, layer["down"] @ layer["up"], atol=1e-6)
    assert {*layer["owner"]} == {1, 2, 3} and len(layer["owner"]) == added.shape[1]
    moved = abs((leaf(run.final, path) - leaf(run.starts[2], path)) @ start["up"].T).max(axis=0)
    assert moved[start["owner"] > 0].max() < 1e-6 < 1e-4 < moved.max()


@pytest.mark.slow
def test_e2_lora_distils_the_aligned_old_logits_from_the_network_without_the_new_pair(run_of):
    run, rng = run_of("e2_lora"), np.random.default_rng(0)
    phase, state, batch = run.phases[2], run.starts[2], batch_of(run, of_task(run, 2)[:3])
    own = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f4"), state["params"]["own"])
    params, context = state["params"] | {"own": own}, phase.context(state)
    embed = jax.jit(lambda params: run.plan.setup.model.using(params).features(batch["image"]))
    merged = jax.jit(run.plan.learner.merged_params)(params, context)
    student, teacher = (np.asarray(embed(one)) for one in (merged, params))
    head, slot = state["heads"]["aligned"], params["slot"]
    ours, theirs = (
        log_softmax((x @ head["kernel"] + head["bias"])[:, :4] / 2, axis=1)
        for x in (student, teacher)
    )
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    local = log_softmax(student @ slot["kernel"] + slot["bias"], axis=1)
    expected = -local[range(3), batch["label"] - 4].mean() + 0.25 * 4 * divergence
    assert divergence > 1e-3
    assert jax.jit(phase.loss)(params, context, batch)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bank"),
    [
        ("dualprompt", "params/encoder/adapters/task_prefixes/keys"),
        ("coda_prompt", "params/encoder/adapters/components/keys"),
        ("sd_lora", "sd_lora/weights"),
    ],
)
def test_learn_makes_room_for_each_addition_and_the_export_answers_alike(name, bank, tmp_path):
    config = tiny(name, remat="true")
    for names in ("01", "46"):
        model = clvit.Model(config) if names == "01" else clvit.load(tmp_path / "model")
        model.learn(write_digits(tmp_path / names, dict.fromkeys(names, 10)))
        model.save(tmp_path / "model")
    rows = flatten_dict(arrays_of(saved.load(tmp_path / "model")), sep="/")[bank]
    assert len(rows) == 2 and rows.all()
    model.export(tmp_path / "export")
    assert (tmp_path / "export/config.json").exists() == (name == "sd_lora")
    models = model, clvit.load(tmp_path / "export")
    np.testing.assert_allclose(*(probabilities(one, tmp_path / "01") for one in models), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("coda_prompt", {"coda_prompt.components": "6"}, "Lower coda_prompt.components"),
        ("dualprompt", {"dualprompt.task_layers": "1"}, "layers, 0 to 0"),
        ("ranpac", {"train.head_start": "zero"}, "cannot start at 0"),
        ("slca", {"train.head_start": "discriminant"}, "Switch one of the two off"),
        ("inflora", {"model.weights": ""}, "needs a pretrained ViT"),
    ],
)
def test_what_cannot_work_is_refused_before_training(name, overrides, message):
    with pytest.raises(UserError, match=message):
        checks.check(config := tiny(name, **overrides))
        make_plan(config)
