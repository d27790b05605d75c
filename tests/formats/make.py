"""Writes the fixtures that the current format lacks. Run it from the repository's root."""

import functools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import clvit
from clvit.heads import auto, kernel_ridge
from clvit.runs import experiment
from clvit.storage import files, store
from clvit.training.checkpoints import Checkpoints
from tests.helpers import TINY, TINY_VIT, tiny_config
from tests.small_models import DIGITS, small_model, write_digits

IMAGES = np.uint8(DIGITS.images[-8:] * 15)
WEIGHTS = "model.weights=tests/golden/vit/dinov2"

METHODS = ("finetune", "joint", "replay", "hc2d", "dytox", "dytox_hc2d", "arcl", "seq_ft", "frozen")
RUNS = (*METHODS, "recommended", "during")


def config_of(method):
    if method == "during":
        config = config_of("dytox_hc2d")
        config.hc2d.update(placement="during", base_loss="whole", lambda_unit="gradient")
        return config
    if method == "recommended":  # It stops in the second task, so that there is an average.
        config = config_of("seq_ft")
        config.head, config.train.head_start = "discriminant", "discriminant"
        config.average.floor, config.heads.carry = 0.25, True
        return config
    if method in ("arcl", "seq_ft", "frozen"):
        return tiny_config(
            f"method={method}",
            WEIGHTS,
            "data.class_order=3,0,4,1",
            "data.num_tasks=2",
            spec=TINY_VIT,
        )
    return tiny_config(f"method={method}", "model.width=8", "data.task_sizes=4,2", spec=TINY)


def answers(path):
    return [one.top for one in clvit.load(path).predict(IMAGES, top_k=99)]


def write_run(method, folder):
    config, save = config_of(method), Checkpoints.save
    config.checkpoint_seconds = 0

    def save_and_copy(checkpoints, record, state, **notes):
        save(checkpoints, record, state, **notes)
        checkpoints.wait()
        if (
            record.step == 1
            and (record.task == 1 or method == "joint")
            and "balance" not in str(record.losses)
        ):
            shutil.rmtree(folder / "stopped", ignore_errors=True)
            shutil.copytree(folder / "finished", folder / "stopped")

    with mock.patch.object(Checkpoints, "save", save_and_copy):
        experiment.run(config, folder / "finished")


def write_learned(folder):
    model = small_model(WEIGHTS, "method=seq_ft")
    # It keeps the route to its images, which within `folder` names none of the machine's folders.
    for names in ("01", "47"):
        model.learn(write_digits(folder / "digits", dict.fromkeys(names, 6)))
        model.save(folder / "finished")
    shutil.rmtree(folder / "digits")
    model.export(folder / "export")
    (folder / "export" / "model.jaxexport").unlink()  # It is JAX's format, and names source files.


def write_kernel(folder):
    """An ensemble under kernel ridge, which so few images would not choose."""
    model = small_model(f"{WEIGHTS}+tests/golden/vit/siglip")
    clear = dict.fromkeys(["has_room_to_gain", "is_clear_gain"], lambda *_: True)
    keeping_landmarks = mock.patch.object(kernel_ridge, "_CLOSEST", 2)
    with mock.patch.multiple(auto, FEWEST_IMAGES=0, **clear), keeping_landmarks:
        model.learn(write_digits(folder / "digits", dict.fromkeys("014", 20)))
    assert len(model._model.heads["auto"]["landmarks"]) == 30
    model.save(folder / "finished")
    shutil.rmtree(folder / "digits")


if __name__ == "__main__":
    target = Path(__file__).parent / str(store.FORMAT)
    target.mkdir(exist_ok=True)
    writers = {name: functools.partial(write_run, name) for name in RUNS}
    for name, write in (writers | {"learned": write_learned, "kernel": write_kernel}).items():
        if (target / f"{name}.tar.xz").exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            write(folder := Path(scratch))
            for events in folder.glob("*/events"):  # Their names hold the machine's.
                shutil.rmtree(events)
            files.write_json(folder / "answers.json", answers(folder / "finished"))
            shutil.make_archive(target / name, "xztar", folder)
