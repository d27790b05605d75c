"""What every rival promises. Each config in configs/rivals makes one tiny run of two tasks."""

import shutil
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.special import softmax

import clvit
from clvit.classifier import saved
from clvit.config import load_config, loading
from clvit.data.examples import Examples
from clvit.runs import experiment
from clvit.runs.plan import make_plan
from clvit.storage import files
from clvit.training import devices
from clvit.training.checkpoints import Checkpoints
from clvit.training.loop import Loop
from tests.helpers import ROOT, arrays_of, same

pytestmark = pytest.mark.slow

RIVALS = sorted(path.stem for path in (ROOT / "configs/rivals").glob("*.py"))
VIT = {"model.weights": str(ROOT / "tests/golden/vit/dinov2"), "model.image_size": "16"}
CONVIT = {"model.image_size": "8", "model.patch_size": "4", "model.width": "8", "model.heads": "2"}
TINY = {
    "data.source": "digits",
    "data.class_order": "3,0,4,1",
    "data.num_tasks": "2",
    "data.train_per_class": "9",
    "data.test_per_class": "4",
    "batch_size": "10",  # Four devices do not divide it.
    "train.epochs": "1",
    "train.warmup_epochs": "0",
    "memory.size": "12",
    "balance.epochs": "1",
    "augment.on_device": "false",
    "measure.drift": "false",
}
# What else a rival needs to fit a ViT of two narrow blocks, or to be quick.
SMALL = {
    "anacp": {"anacp.units": "32"},
    "coda_prompt": {"coda_prompt.layers": "0", "coda_prompt.components": "3"},
    "dualprompt": {"dualprompt.shared_layers": "0", "dualprompt.task_layers": "0"},
    "ranpac": {"ranpac.units": "32"},
}


def tiny_rival(name):
    config = load_config(f"{name}:quick")
    backbone = VIT if config.model.weights else CONVIT
    return loading.overridden(config, TINY | backbone | SMALL.get(name, {}))


@pytest.fixture(scope="module", params=RIVALS)
def run(request, tmp_path_factory):
    """The whole run, and a copy of it as it was after one step of the second task.

    A rival that takes no such step is copied between the tasks.
    """
    config, folder = tiny_rival(request.param), tmp_path_factory.mktemp(request.param)
    plan, save = make_plan(config), Checkpoints.save

    def is_due(loop):
        return (loop.record.task, loop.record.step) == (1, 1) and not steps

    def save_and_copy(checkpoints, record, state, **notes):
        save(checkpoints, record, state, **notes)
        if record.task == 1:
            checkpoints.wait()
            steps.extend(filter(None, [record.step]))
            shutil.rmtree(folder / "stopped", ignore_errors=True)
            shutil.copytree(folder / "whole", folder / "stopped")

    steps = []
    with (
        mock.patch.object(Loop, "_save_is_due", is_due),
        mock.patch.object(Checkpoints, "save", save_and_copy),
        mock.patch.object(experiment, "make_plan", lambda config: plan),
    ):
        results = experiment.run(config, folder / "whole")
    model = saved.load(folder / "whole")
    return SimpleNamespace(config=config, plan=plan, folder=folder, results=results, model=model)


def logits_of(run, examples):
    evaluator, head = run.plan.setup.evaluator, run.model.head
    embeddings = evaluator.collect(evaluator.embed, (run.model.params,), examples)
    return head.logits(head.served(head.fitted(arrays_of(run.model)), range(4), 1), embeddings)


def resumed(run, name):
    """Finishes a copy of the stopped run, with a learner of its own."""
    return experiment.run(run.config, shutil.copytree(run.folder / "stopped", run.folder / name))


def test_it_records_what_it_costs(run):
    results, state = files.read_json(run.folder / "whole/results.json"), arrays_of(run.model)
    assert results["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(state["params"]))
    # The last save adds only the list of the images learned.
    kept = jax.tree.leaves({name: entry for name, entry in state.items() if name != "learned"})
    assert results["stored_bytes"] == sum(leaf.nbytes for leaf in kept)
    assert results["stored_bytes_by_part"]["params"] == 4 * results["parameters"]


def test_it_resumes_bit_for_bit(run):
    results = resumed(run, "again")
    assert results["resumes"] == 1 and results["accuracy_matrix"] == run.results["accuracy_matrix"]
    assert same(arrays_of(saved.load(run.folder / "again")), arrays_of(run.model))


def test_one_device_goes_on_as_four_do(run, monkeypatch):
    one = SimpleNamespace(device_count=lambda: 1, local_device_count=lambda: 1)
    one.local_devices = lambda: jax.local_devices()[:1]
    monkeypatch.setattr(devices, "jax", SimpleNamespace(**vars(jax) | vars(one)))
    monkeypatch.setattr(devices, "_sharding", devices._sharding.__wrapped__)
    results = resumed(run, "alone")
    assert (results["devices"][:3], run.results["devices"][:3]) == ("1 x", "4 x")
    assert results["accuracy_matrix"] == run.results["accuracy_matrix"]
    for phase, terms in run.results["phase_means"].items():  # The gradient's norm is one of them.
        assert results["phase_means"][phase] == pytest.approx(terms, rel=1e-3, abs=1e-6)


def test_an_answer_does_not_depend_on_the_batch(run):
    test = run.plan.dataset.test
    together = logits_of(run, test)
    assert np.ptp(together, axis=0).min() > 0
    noise = np.random.default_rng(0).integers(256, size=(9, 8, 8, 3), dtype=np.uint8)
    among_noise = Examples.joined([Examples(noise.__getitem__, np.zeros(9, int)), test])
    np.testing.assert_allclose(logits_of(run, among_noise)[9:], together, rtol=1e-4, atol=1e-5)


def test_the_saved_model_predicts_one_image_as_the_run_scored_it(run):
    test, names = run.plan.dataset.test, run.plan.dataset.class_names
    logits = logits_of(run, test)
    right = logits.argmax(axis=1) == test.labels
    assert 100 * right.mean() == pytest.approx(run.results["last_accuracy"])
    (answer,) = clvit.load(run.folder / "whole").predict(test.read(0), top_k=4)
    expected = softmax(logits[0] / run.model.temperature)
    assert answer.top == pytest.approx(dict(zip(names, expected, strict=True)), abs=1e-3)
