import contextlib
import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

from clvit.classifier import serialization
from clvit.config import loading
from clvit.data.examples import Examples
from clvit.models import networks
from clvit.storage.network import Network
from clvit.training.checkpoints import Checkpoints

ROOT = Path(__file__).parents[1]
TINY, TINY_VIT = (str(ROOT / "tests" / name) for name in ("tiny.py", "tiny_vit.py"))


def golden(name):
    return dict(np.load(ROOT / "tests" / "golden" / f"{name}.npz"))


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the real images in ../shared/data/{name}")
    return path


def tiny_config(*overrides, spec=TINY):
    return loading.load(spec, dict(override.split("=", 1) for override in overrides)).config


def numbered_examples(labels):
    """Examples whose every pixel holds their position."""
    return Examples(lambda i: np.full((4, 4, 3), i, np.uint8), np.asarray(labels))


def numbers_of(examples):
    return [int(examples.read(i)[0, 0, 0]) for i in range(len(examples))]


def write_images(root, counts, size=(8, 8)):
    """Writes `counts[folder]` noise images into each folder under `root`."""
    rng = np.random.default_rng(0)
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(256, size=(*size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / folder / f"{index}.png")
    return root


def cifar_archive(**replaced):
    """Returns a CIFAR-100 archive with 2 + 1 noise images a class, and its training pixels."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(300, 32, 32, 3), dtype=np.uint8)
    labels = np.stack([np.zeros(300), np.arange(300) % 100], axis=1).astype(np.uint8)
    records = np.hstack([labels, pixels.transpose(0, 3, 1, 2).reshape(300, -1)])
    members = {
        "fine_label_names.txt": "".join(f"class{k}\n" for k in range(100)).encode(),
        "train.bin": records[:200].tobytes(),
        "test.bin": records[200:].tobytes(),
    } | replaced
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in members.items():
            if content is not None:
                member = tarfile.TarInfo(f"cifar-100-binary/{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return archive.getvalue(), pixels[:200]


def start_clvit(*arguments, cwd, devices=4, optimized=False):
    flags = "" if optimized else os.environ["XLA_FLAGS"]
    flags += f" --xla_force_host_platform_device_count={devices}"
    return subprocess.Popen(
        [sys.executable, ROOT / "main.py", *arguments],
        cwd=cwd,
        env=os.environ | {"XLA_FLAGS": flags},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def run_clvit(*arguments, status=0, **options):
    """Runs the real command line, and returns its stdout and stderr."""
    process = start_clvit(*arguments, **options)
    out, err = process.communicate()
    assert process.returncode == status, err
    assert "Traceback" not in err
    return out, err


def wait_for_save(process, workdir, is_wanted=lambda run: True):
    """Returns where the run stands at its next save that `is_wanted`, or when it has ended."""

    def saved():
        path = workdir / "record.json"
        return json.loads(path.read_bytes())["run"] if path.exists() else None

    before = saved()
    while process.poll() is None and ((run := saved()) == before or not is_wanted(run)):
        time.sleep(0.005)
    return saved()


@contextlib.contextmanager
def dying_after_save(task, step, holding="params"):
    """Interrupts the run inside, once it has saved at that place with that entry in its state."""
    save = Checkpoints.save

    def save_then_die(checkpoints, record, state):
        save(checkpoints, record, state)
        if (record.task, record.step) == (task, step) and holding in state:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_then_die), pytest.raises(KeyboardInterrupt):
        yield


def run_with_lone_copy(package, folder, *arguments):
    """Runs Python in `folder`, where a copy of `package` is all there is of this project."""
    shutil.copytree(ROOT / package, folder / package, dirs_exist_ok=True)
    for other in {"clvit", "hc2d_jax", "arcl_jax"} - {package}:
        (folder / f"{other}.py").write_text("raise ImportError('not part of the copy')")
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def same(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, one, other))


def arrays_of(model):
    """All of a saved model's arrays, by the entry that stores them."""
    return serialization.to_entries(model, ROOT)


def of_width(width):
    """As much of a network as a head reads."""
    return Network("vit", {"width": width}, 0, 0, (), ())


def reopened_network(model):
    """The model as it is built again from its description in JSON."""
    stored = json.loads(json.dumps(dataclasses.asdict(networks.describe(model))))
    return networks.build(Network.from_json(stored), "float32")
