import json

import numpy as np
import pytest

from clvit.data import orders, tasks
from tests.helpers import cifar_archive, shared_data, tiny_config, write_images


def test_the_orders_are_dytoxs():
    published = json.loads(shared_data("class_orders.json").read_text())
    assert [*map(list, orders.CIFAR100_LABELS)] == [
        published[f"cifar100_order{k}"] for k in (1, 2, 3)
    ]
    synsets = [published["imagenet100_wnids"][label] for label in published["imagenet100_order1"]]
    assert list(orders.IMAGENET100_SYNSETS) == synsets


def test_the_rivals_order_is_that_of_numpys_seed_1993():
    assert list(orders.SEED_1993_LABELS) == np.random.RandomState(1993).permutation(100).tolist()


def test_the_seed_picks_the_order_but_not_the_datas_digest(tmp_path):
    (tmp_path / "cifar.tar.gz").write_bytes(cifar_archive()[0])
    source = f"data.source={tmp_path}/cifar.tar.gz"
    sets = [
        tasks.open_dataset(tiny_config(source, f"seed={seed}", spec="hc2d_cifar"))
        for seed in range(4)
    ]
    assert [dataset.class_names[:2] for dataset in sets[:3]] == [
        ("class87", "class0"),
        ("class58", "class30"),
        ("class71", "class54"),
    ]
    assert len({dataset.class_names for dataset in sets}) == 4
    assert len({dataset.sha256() for dataset in sets}) == 1


@pytest.mark.parametrize("variant", ["", ":cpu"])
def test_imagenet100_from_imagenets_own_layout(tmp_path, variant):
    synsets = orders.IMAGENET100_SYNSETS
    write_images(tmp_path, {f"{split}/{name}": 1 for split in ("train", "val") for name in synsets})
    write_images(tmp_path, {"test": 1, "train/n15075141": 0})  # Neither is opened.
    config = tiny_config(f"data.source={tmp_path}", spec=f"hc2d_imagenet100{variant}")
    dataset = tasks.open_dataset(config)
    assert (dataset.class_names, len(dataset.train), len(dataset.test)) == (synsets, 100, 100)
