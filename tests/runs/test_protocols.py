"""The protocols beside plain class-incremental learning."""

from unittest import mock

import numpy as np
import pytest

from clvit.classifier import saved
from clvit.commands import main
from clvit.config.checks import check
from clvit.data import tasks
from clvit.data.examples import digest
from clvit.errors import UserError
from clvit.learners import memory
from clvit.runs import experiment, results
from clvit.runs.plan import make_plan
from clvit.runs.reports.summary import summary
from clvit.runs.scoring import Scorer
from tests.helpers import (
    TINY,
    TINY_VIT,
    numbered_examples,
    numbers_of,
    same,
    tiny_config,
    write_images,
)

LIGHT = ("method=finetune", "measure.drift=false")


def test_stored_bytes_leave_out_measures_and_other_heads():
    floats = np.zeros(5, np.float32)
    state = {"params": {"a": floats, "b": {"c": floats}}, "drift": {"percent": floats}}
    state["statistics"] = {"class_mean": {"means": np.zeros(3)}, "discriminant": {"x": floats}}
    assert results.stored_bytes(state, "class_mean") == {"params": 40, "statistics": 24}
    assert results.stored_bytes(state, "concatenated") == {"params": 40}


def test_only_the_first_task_trains_and_the_head_learns_the_rest(runner):
    outcome, workdir, starts = runner(TINY, *LIGHT, "train.freeze_after=1", "head=class_mean")
    assert [*starts] == [(0, "train")]
    counts = saved.load(workdir).statistics["class_mean"]["counts"]
    assert counts.tolist() == [12] * 6 and outcome["accuracy_matrix"][-1][-1] > 0
    with pytest.raises(UserError, match="concatenated head needs training"):
        check(tiny_config("train.freeze_after=1"))


def test_a_known_task_leaves_only_its_own_classes_to_choose_from():
    plan = make_plan(tiny_config(*LIGHT, "data.task_sizes=4,2", "data.test_per_class=1"))
    cut = tasks.cut(plan.dataset, plan.setup.task_sizes)
    labels = np.concatenate([task.test.labels for task in cut])
    # The last two classes outbid the first four. Class 1's image is also mistaken for class 0.
    logits = np.eye(6)[np.where(labels == 1, 0, labels)] + [0, 0, 0, 0, 2, 2]
    state = {"params": {"head": {"linear": {"kernel": np.eye(6), "bias": np.zeros(6)}}}}
    with mock.patch.object(Scorer, "_embedded", return_value=np.split(logits, [3])):
        score = Scorer(plan.setup).score(state, cut)["concatenated"]
    assert (score.correct, score.within_task, score.confusion) == ([0, 2], [3, 2], [[0, 4], [0, 2]])


def test_a_run_reports_both_accuracies(runner):
    outcome = runner(TINY, *LIGHT, "train.freeze_after=1", "head=class_mean")[0]
    told, untold = outcome["task_incremental"]["accuracy_matrix"], outcome["accuracy_matrix"]
    assert told[0] == untold[0] and told[-1][-1] == 100  # The last task has one class.
    assert np.greater_equal(told[-1], untold[-1]).all() and "Told each" in summary(outcome)


def test_later_tasks_have_a_few_shots_and_the_data_keeps_its_digest():
    whole, few = (make_plan(tiny_config(f"data.shots={shots}")) for shots in (0, 2))
    cut = tasks.cut(few.dataset, few.setup.task_sizes)
    assert cut[-1].class_sizes == (12, 12, 12, 2, 2, 2) and len(cut[1].test) == 14
    assert {*few.dataset.train.digests()} < {*whole.dataset.train.digests()}
    assert few.origin()["data_sha256"] == whole.origin()["data_sha256"]


def herded(store, stored, labels, start, tasks=1):
    new = numbered_examples([0] * start + labels).take(start + np.arange(len(labels)))
    return store.update(stored, new, lambda shard: np.eye(len(labels)), tasks)


def test_a_memory_of_so_many_a_class_grows():
    store = make_plan(tiny_config("method=replay", "memory.per_class=3")).learner.memory
    stored = herded(store, herded(store, None, [0] * 5 + [1] * 2, 0), [2, 3, 4] * 4, 7)
    assert np.bincount(stored["labels"]).tolist() == [3, 2, 3, 3, 3]
    assert store.shard_size([5, 2, 4, 4, 4]) == 14


def test_each_domain_gets_its_share_of_a_classs_exemplars():
    store, stored = memory.Memory(12, 1), None
    for index in range(4):
        stored = herded(store, stored, [0] * 20, 20 * index, index + 1)
        counts = np.bincount(np.array(numbers_of(memory.examples_of(stored))) // 20)
        assert counts.sum() == 12 and len(counts) == index + 1 and np.ptp(counts) <= 1


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    sizes = {"art": 5, "photo": 10, "sketch": 15}
    counts = {f"{domain}/{name}": size for domain, size in sizes.items() for name in "ab"}
    return write_images(tmp_path_factory.mktemp("styles"), counts)


def by_domain(source, *overrides):
    options = "data.increment=domains", "data.class_order=", "data.domain_order=photo,art,sketch"
    return f"data.source={source}", *options, *overrides


def test_each_domain_is_a_task_of_all_classes(styles):
    plan = make_plan(tiny_config(*by_domain(styles, "method=replay", "memory.size=99")))
    cut = tasks.cut(plan.dataset, plan.setup.task_sizes)
    assert [(task.domain, len(task.classes), len(task.train), len(task.test)) for task in cut] == [
        ("photo", 2, 16, 4),
        ("art", 0, 8, 2),
        ("sketch", 0, 24, 6),
    ]
    assert [*map(plan.learner.epoch_size, cut)] == [16, 24, 48]
    for split in (cut[1].train, cut[1].test):
        for own, label in zip(split.digests(), split.labels, strict=True):
            folder = styles / "art" / plan.dataset.class_names[label]
            assert own in {digest(path.read_bytes()) for path in folder.iterdir()}
    few = make_plan(tiny_config(*by_domain(styles, "data.shots=1", "data.split=validation")))
    assert few.dataset.domains == (("photo", 14, 2), ("art", 2, 2), ("sketch", 2, 2))
    joint = make_plan(tiny_config(*by_domain(styles, "method=joint")))
    assert [len(task.train) for task in tasks.cut(joint.dataset, joint.setup.task_sizes)] == [48]


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "method"), [(TINY, "replay"), (TINY_VIT, "seq_ft")])
def test_every_domain_trains_and_is_scored(styles, runner, tmp_path, spec, method):
    options = f"method={method}", "measure.drift=false", "balance.epochs=0", "head=concatenated"
    outcome, workdir, starts = runner(spec, *by_domain(styles, *options))
    assert [*starts] == [(task, "train") for task in range(3)]
    assert outcome["domains"] == ["photo", "art", "sketch"] and outcome["test_counts"] == [4, 2, 6]
    assert [*map(len, outcome["accuracy_matrix"])] == [1, 2, 3] and not outcome["task_incremental"]
    assert outcome["tasks"] == [saved.load(workdir).classes] * 3
    if method == "seq_ft":  # The one head goes on from where it was.
        params = starts[1, "train"]["params"]
        assert same(params["slot"], params["head"]["linear"])
    else:
        assert main(["report", str(workdir), f"--out={tmp_path}/report"]) == 0
        assert "2 classes in 3 domain(s)" in (tmp_path / "report/index.html").read_text()


def test_domains_as_classes_stop_a_run_with_its_own_keys(styles):
    with pytest.raises(UserError, match=r"--config\.data\.layout=domains"):
        tasks.open_dataset(tiny_config(f"data.source={styles}", "data.class_order="))


@pytest.mark.parametrize(
    ("folders", "overrides", "message"),
    [
        ("art/a art/b photo/a", [], "photo has no image of b"),
        ("train/art/a test/art/a", [], "not two or more domains"),
        ("cat dog", [], "holds no class folders"),
        ("art/a photo/a", ["data.domain_order=art,foto"], "Did you mean photo"),
        ("art/a photo/a", ["data.domain_order=art,art"], "at most once"),
        ("art/a photo/a", ["method=dytox"], "method=dytox needs new classes"),
        ("art/a photo/a", ["data.increment=classes", "data.domain_order=art"], "increment=domains"),
    ],
)
def test_refusals_of_domains(tmp_path, folders, overrides, message):
    write_images(tmp_path, dict.fromkeys(folders.split(), 3))
    with pytest.raises(UserError, match=message):
        experiment.prepare(tiny_config(*by_domain(tmp_path, "data.domain_order=", *overrides)))
