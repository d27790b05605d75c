"""A config with its own head, keys, name and logger, and its file as part of a run's identity."""

import gzip
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import clvit
from clvit.classifier import saved
from clvit.commands import main
from clvit.config import checks, load_config, loading, resuming
from clvit.errors import UserError
from clvit.heads import HEADS, MomentsHead, own
from clvit.learn import recipes
from clvit.runs import experiment
from clvit.runs.plan import make_plan
from clvit.runs.reports import formats, page, runs
from clvit.storage import files
from tests.commands.test_sweep import planned
from tests.helpers import ROOT, TINY, of_width, tiny_config
from tests.runs.test_report import table, write_run

MINE = f"""
from clvit.config import load_config
from clvit.learners import Replay

class Mine(Replay):
    strength = 1

def get_config():
    config = load_config({TINY!r})
    config.learner = Mine
    with config.unlocked():
        config.mine = {{"alpha": 0.5}}
    return config
"""


def begun(folder, spec, *overrides):
    """Makes `folder` look as if a run of `spec` had been saved there."""
    folder.mkdir(parents=True)
    for name in ("clvit.txt", "record.json"):
        (folder / name).touch()
    files.write_json(folder / "config.json", loading.as_json(tiny_config(*overrides, spec=spec)))
    return folder


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def test_own_keys_can_be_set_and_belong_to_the_run(mine, tmp_path):
    config = tiny_config("mine.alpha=2", spec="mine.py")
    assert config.mine.alpha == 2 and config.is_locked
    with pytest.raises(UserError, match=r"mine.alpha: 0.5 -> 2"):
        resuming.config_for_resume(begun(tmp_path / "run", "mine.py"), config)


def test_a_sweep_sets_an_own_key_only_where_it_exists(mine):
    found = planned("--config=mine.py", "--config=demo", "--config.mine.alpha=2")
    assert [job.overrides for job in found] == [{"mine.alpha": "2", "seed": "0"}, {"seed": "0"}]


@pytest.mark.parametrize("seeds", ["0,1", "1"])
def test_a_sweep_refuses_to_mix_two_versions_of_a_file(mine, tmp_path, capsys, monkeypatch, seeds):
    monkeypatch.setattr("clvit.commands.process.configure", lambda trains: None)
    begun(tmp_path / "runs/mine-sweep/seed0", "mine.py")
    command = ["sweep", "--config=mine.py", f"--seeds={seeds}", "--print"]
    assert main(command) == 0
    mine.write_text(MINE.replace("strength = 1", "strength = 2"))
    assert main(command) == 2
    assert "has changed since runs/mine-sweep/seed0 began" in capsys.readouterr().err


def test_a_report_never_averages_two_versions_of_a_file(mine, tmp_path):
    digests = []
    for seed in range(2):
        mine.write_text(MINE.replace("strength = 1", f"strength = {seed}"))
        write_run(tmp_path / f"runs/{seed}", f"seed={seed}", spec="mine.py")
        digests.append(load_config("mine.py").file_sha256[:8])
    rows = table(tmp_path / "runs", "scores").rows
    assert [row["Method"] for row in rows] == [f"Mine, file_sha256={one}" for one in digests]


def test_the_digest_covers_the_users_modules_and_the_files_it_builds_on(mine, monkeypatch):
    monkeypatch.syspath_prepend(mine.parent)
    for name in ("my_losses", "my_terms"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    mine.with_name("my_terms.py").write_text("def term(): return 1")
    mine.with_name("my_losses.py").write_text("from my_terms import term")
    mine.write_text(f"import my_losses\n{MINE}")
    outer = "import clvit.config\ndef get_config(): return clvit.config.load_config('mine.py')"
    mine.with_name("outer.py").write_text(outer)
    before = load_config("outer.py").file_sha256
    assert load_config("outer.py").file_sha256 == before
    mine.with_name("my_terms.py").write_text("def term(): return 2")
    assert load_config("outer.py").file_sha256 != before
    assert load_config(TINY).file_sha256 == load_config("derpp").file_sha256 == ""


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("from knobs import WEIGHT", "knobs.py"),
        ("def later():\n    from knobs import WEIGHT", "knobs.py"),
        ("from kit import parts\nimport os.path, numpy.linalg", "kit/knobs.py"),
    ],
    ids=["a constant", "inside a function", "relative, in a folder"],
)
def test_the_digest_follows_any_import(mine, monkeypatch, line, file):
    mine.with_name("kit").mkdir()
    (mine.parent / "kit/parts.py").write_text("from .knobs import WEIGHT")
    (mine.parent / file).write_text("WEIGHT = 1")
    mine.write_text(f"{line}\n{MINE}")
    monkeypatch.syspath_prepend(mine.parent)
    monkeypatch.delitem(sys.modules, "knobs", raising=False)
    before = load_config("mine.py").file_sha256
    (mine.parent / file).write_text("WEIGHT = 2")
    assert load_config("mine.py").file_sha256 != before


def test_a_logger_that_belongs_to_an_object_is_not_copied():
    class Collector:
        def start(self, values):
            return self

    config, collector = load_config(TINY), Collector()
    config.logger = collector.start
    assert loading.with_values(loading.overridden(config, {}), {}).logger({}) is collector


def test_a_run_that_recorded_no_digest_goes_on_without_one(mine, tmp_path):
    stored = files.read_json(path := begun(tmp_path / "run", "mine.py") / "config.json")
    files.write_json(path, {key: stored[key] for key in stored.keys() - {"file_sha256"}})
    assert resuming.config_for_resume(path.parent, load_config("mine.py")).file_sha256 == ""


def test_rows_have_their_display_names_and_the_best_figures_are_bold(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_drawings", lambda *arguments: [])
    ours = "display_name=<Ours>", "balance.epochs=0"
    write_run(tmp_path / "a", *ours, last=(30, 40), stored_images=None)
    write_run(tmp_path / "b", "method=replay", last=(40, 20))
    write_run(tmp_path / "c", "method=joint", last=(50, 50), tasks=[[*"abcd"]])
    scores = table(tmp_path, "scores")
    rows = {row["Method"]: row for row in scores.rows}
    assert [*rows] == ["replay", "<Ours>", "joint"]
    bold = {
        name: [key for key in ("Average", "Last", "Forgetting") if row[key].is_best]
        for name, row in rows.items()
    }
    assert bold == {"<Ours>": ["Average", "Last"], "replay": ["Forgetting"], "joint": []}
    assert rows["<Ours>"]["Stored images"] == "unknown"
    assert "| **80.0** | **70.0** | 30.0 |" in formats.as_markdown(scores)
    assert r"\textbf{80.0} & \textbf{70.0} & 30.0" in formats.as_latex(scores)
    shown = formats.as_text(scores, has_bold=True)
    assert "\033[1m70.0\033[0m" in shown
    assert shown.replace("\033[1m", "").replace("\033[0m", "") == formats.as_text(scores)
    html = page.write_report(runs.find([tmp_path]), tmp_path / "report").read_text()
    assert "<strong>70.0</strong>" in html and "<td>&lt;Ours&gt;</td>" in html


class Euclidean(MomentsHead):
    name = "euclidean"

    def fit(self, stats, trained, task):
        means = stats["means"]
        return {"kernel": means.T, "bias": -(means**2).sum(axis=1) / 2}


class Squashed(Euclidean):
    name = "squashed"

    def logits(self, fitted, embeddings):
        return np.tanh(super().logits(fitted, embeddings))


@pytest.mark.parametrize("name", ["class_mean", "own", "a/b", None])
def test_an_own_head_needs_a_name_of_its_own(name):
    config = tiny_config()
    config.head = type("Mine", (MomentsHead,), {"name": name} if name else {})
    with pytest.raises(UserError, match="Mine needs a name of its own"):
        checks.check(config)


def test_an_own_head_is_refused_where_its_code_would_be_missing():
    config = tiny_config()
    config.head = Squashed
    with pytest.raises(UserError, match="own head is for a run"):
        recipes.choose(None, config, {})
    state = {"heads": {"squashed": {"kernel": np.ones((2, 2)), "bias": np.ones(2)}}}
    state = own.with_linear_copy(Squashed(config, of_width(2)), state)
    with pytest.raises(UserError, match="squashed, is not a linear layer"):
        own.SavedOwnHead(loading.as_stored(config), of_width(2)).fitted(state)


@pytest.mark.slow
def test_an_own_head_scores_a_run_and_its_model_predicts_without_it(tmp_path):
    config = tiny_config("method=finetune")
    config.head, config.other_heads = Euclidean, (Squashed, "class_mean")
    results = clvit.run(config, tmp_path / "run")
    assert (results["head"], [*results["other_heads"]]) == ("euclidean", ["squashed", "class_mean"])
    assert "euclidean" not in HEADS and clvit.run(config, tmp_path / "run") == results

    plan, model = make_plan(config), clvit.load(tmp_path / "run")
    stored, evaluator = saved.load(tmp_path / "run"), plan.setup.evaluator
    rows = evaluator.collect(evaluator.embed, (stored.params,), plan.dataset.train)
    mean = rows[plan.dataset.train.labels == 5].mean(axis=0)
    np.testing.assert_allclose(stored.heads["euclidean"]["kernel"][:, 5], mean, atol=1e-4)
    images = [*map(plan.dataset.test.read, range(len(plan.dataset.test)))]
    names = np.array(plan.dataset.class_names)[plan.dataset.test.labels]
    labels = [answer.label for answer in model.predict(images)]
    assert 100 * np.mean(names == labels) == pytest.approx(results["last_accuracy"])


@pytest.mark.slow
def test_the_wandb_example_and_the_profile(tmp_path, monkeypatch):
    started, logged = [], []

    def init(**arguments):
        started.append(arguments)
        return SimpleNamespace(log=logged.append)

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    config = tiny_config("method=finetune", "measure.profile_steps=2")
    config.logger = load_config(str(ROOT / "examples/wandb_logger.py")).logger
    results = experiment.run(config, tmp_path)
    assert started == [{"project": "clvit", "config": results["config"]}]
    scores = [(row["task"], row["evaluation/accuracy"]) for row in logged if "task" in row]
    assert scores == [*enumerate(results["accuracy"], start=1)]
    assert [row["step"] for row in logged if "step" in row] == [*range(1, 19)]
    assert logged[0]["train/loss"] == results["first_step"]["loss"]
    (trace,) = tmp_path.glob("profile/train/plugins/profile/*/*.trace.json.gz")
    assert b'"name":"dot' in gzip.decompress(trace.read_bytes())
