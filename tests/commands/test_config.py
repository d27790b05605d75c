import pytest

from clvit.commands import main, process
from clvit.config import loading
from clvit.config.checks import check
from clvit.learn import recipes
from clvit.storage import workdir
from tests.helpers import ROOT, TINY, tiny_config


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").rglob("*.py")), ids=lambda path: path.stem
)
def test_shipped_configs_are_valid_by_name_and_by_path(path):
    loaded = loading.load(path.stem, {})
    check(recipes.for_addition(loaded.config, [50, 50]))  # It settles method=auto.
    for variant in loaded.variants:
        other = loading.load(f"{path}:{variant}", {})
        check(other.config)
        assert other.name == f"{path.stem}-{variant}"


def test_the_cpu_variant_keeps_the_whole_benchmark():
    config = loading.load("hc2d_cifar:cpu", {}).config
    assert (config.data.num_tasks, config.memory.size, config.data.class_order) == (10, 2000, ())
    assert (config.data.test_per_class, config.data.split) == (0, "test")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("data.class_order=3,1", (3, 1)),
        ("data.class_order=[3, 'oak tree']", (3, "oak tree")),
        ("data.class_order=oak tree, rose", ("oak tree", "rose")),
        ("data.task_sizes=6", (6,)),
        ("augment.flip=False", False),
        ("hc2d.lambda_pos=0", 0.0),
        ("data.source=a=b", "a=b"),
    ],
)
def test_overrides(override, value):
    assert loading.flatten(tiny_config(override))[override.partition("=")[0]] == value


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    """Runs the command line on a mistake, and returns its message."""
    monkeypatch.setattr(process, "configure", lambda trains: None)
    monkeypatch.chdir(tmp_path)

    def refusal(*arguments):
        usual = [] if arguments[0].startswith("--config=") else [f"--config={TINY}"]
        assert main([*usual, *arguments]) == 2
        out, err = capsys.readouterr()
        assert not out and len(err.splitlines()) <= 4
        assert not (tmp_path / "runs").exists()
        return err

    return refusal


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config=nowhere.py", "no config nowhere.py"),
        ("--config=hc2d_cifar:gpu", "no variant 'gpu'. It has: cpu"),
        (f"--config={ROOT / 'README.md'}", "README.md is not a config"),
        (f"--config={ROOT / 'main.py'}", "main.py is not a config"),
        ("--config.memory.sise=5", "memory.sise. Did you mean memory.size?"),
        ("--config.method=gem", "one of finetune, replay"),
        ("--config.batch_size=many", "batch_size=many is not a whole number"),
        ("--config.batch_size=0", "batch_size=0"),
        ("--config.head=mine", "or a subclass of clvit.heads.Head"),
        ("--config.file_sha256=0", "cannot be set"),
        ("--config.memory.size=-1", "memory.size=-1"),
        ("--config.memory.size=5", "memory.size=5 cannot hold"),
        ("--config.hc2d.lambda_ind=nan", "lambda_ind=nan"),
        ("--config.hc2d.core_mass=80", "at most 1"),
        ("--config.data.task_sizes=a,b", "whole numbers"),
        ("--config.method=arcl", "needs a pretrained ViT"),
        ("--config.train.parameters=qkv", "needs a pretrained ViT"),
        ("--config.other_heads=refined,best", "a list of concatenated, refined"),
        ("--config.data.train_list=train.txt", "Give both"),
        ("--config=arcl_imagenet_r", "imagenet-r does not exist"),
        ("--config.model.stem=conv", "one of linear, convolutional"),
        ("--config.model.heads=3", "multiple of model.heads=3"),
        ("--config.data.source=/no/such/folder", "/no/such/folder does not exist"),
        (f"--workdir={ROOT / 'main.py'}", "Cannot write to"),
    ],
)
def test_mistakes(refusal, argument, message):
    assert message in refusal(argument)


def test_a_workdir_in_use_is_refused(refusal, tmp_path):
    with workdir.claim(tmp_path / "busy"):
        assert "Another process" in refusal("--workdir=busy")


@pytest.mark.parametrize("name", ["checkpoints/100/weights", "config.json", "record.json"])
def test_another_programs_files_are_left_alone(refusal, tmp_path, name):
    path = tmp_path / "theirs" / name
    path.parent.mkdir(parents=True)
    path.write_text("theirs")
    assert "another program's" in refusal("--workdir=theirs")
    assert path.read_text() == "theirs" and len(list((tmp_path / "theirs").iterdir())) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("default_config().train.epoch = 3", "line 3: There is no config key epoch. Did you mean"),
        ("default_config().mine = {'alpha': 1}", "set it inside `with config.unlocked():`"),
        ("default_config().train.epochs()", "mine.py, line 3: TypeError"),
        ("return (", "SyntaxError"),
        ("default_config()", "must return a ConfigDict, not None"),
    ],
)
def test_mistakes_in_a_config_file(refusal, tmp_path, body, message):
    source = f"from clvit.config import default_config\ndef get_config():\n    {body}\n"
    (tmp_path / "mine.py").write_text(source)
    assert message in (said := refusal("--config=mine.py")) and len(said) < 200


@pytest.mark.parametrize("command", [[], ["learn", "model", "photos"], ["check"]])
def test_only_a_sweep_takes_two_configs(refusal, capsys, command):
    assert main([*command, "--config=demo", "--config=frozen"]) == 2
    assert "twice, as demo and frozen" in capsys.readouterr().err
