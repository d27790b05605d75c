import gzip

import numpy as np
import pytest

from clvit.data import tasks
from clvit.data.images.decoder import Decoding
from clvit.data.sources import datasets
from clvit.errors import UserError
from tests.helpers import shared_data, tiny_config, write_images


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "first_class"),
    [("imagenet_r", (24_000, 6_000), "n01443537"), ("domainnet", (47_532, 20_450), "pickup_truck")],
)
def test_the_authors_lists_on_a_tree_with_their_names(tmp_path, name, sizes, first_class):
    lists = [shared_data("splits") / f"{name}_{split}.txt.gz" for split in ("train", "val")]
    paths = {
        tmp_path / line.split()[0]
        for listing in lists
        for line in gzip.decompress(listing.read_bytes()).decode().splitlines()
    }
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True)
    for path in paths:
        path.touch()
    overrides = (
        f"data.source={tmp_path}",
        f"data.train_list={lists[0]}",
        f"data.test_list={lists[1]}",
    )
    dataset = tasks.open_dataset(tiny_config(*overrides, spec=f"arcl_{name}"))
    assert (len(dataset.class_names), len(dataset.train), len(dataset.test)) == (200, *sizes)
    assert dataset.class_names[np.random.default_rng(2025).permutation(200).argmin()] == first_class


def test_domains_are_pooled_and_the_split_is_said_not_to_be_the_papers(caplog):
    caplog.set_level("INFO", "clvit")
    dataset = tasks.open_dataset(
        tiny_config(f"data.source={shared_data('pacs')}", spec="arcl_domainnet")
    )
    assert (len(dataset.class_names), len(dataset.train), len(dataset.test)) == (7, 448, 112)
    assert "no paper's split" in caplog.text


def test_generated_domains_are_pooled(tmp_path):
    write_images(tmp_path, {f"{domain}/{name}": 5 for domain in ("art", "photo") for name in "abc"})
    dataset = tasks.open_dataset(tiny_config(f"data.source={tmp_path}", spec="arcl_domainnet"))
    assert (sorted(dataset.class_names), len(dataset.train), len(dataset.test)) == ([*"abc"], 24, 6)


def test_only_the_largest_classes_are_kept(tmp_path):
    write_images(tmp_path, {"real/ant": 5, "real/bee": 4, "real/cat": 3, "sketch/cat": 7})
    config = tiny_config(f"data.source={tmp_path}", "data.largest_classes=2", spec="arcl_domainnet")
    assert sorted(tasks.open_dataset(config).class_names) == ["ant", "cat"]


def listed(root, train, test):
    write_images(root / "images", {"a b": 2, "c": 2})
    for name, text in (("train.txt", train), ("test.txt", test)):
        if text is not None:
            (root / name).write_bytes(text.encode())
    return datasets.load(
        str(root / "images"), Decoding(16), (str(root / "train.txt"), str(root / "test.txt"))
    )


def test_labels_order_the_classes_in_a_list_from_windows(tmp_path):
    dataset = listed(tmp_path, "\ufeffa b/0.png 1\r\nc/0.png\t0\r\n\r\n", "a b/1.png 1\r\n")
    assert (dataset.class_names, dataset.test.labels.tolist()) == (("c", "a b"), [1])
    assert dataset.test.read(0).shape == (8, 8, 3)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ("c/0.png\nc/9.png", "c/1.png", "1 of the 2 files .* such as .*9.png"),
        ("c/0.png", "c/0.png", "in both lists"),
        ("c/0.png", "a b/0.png", "lacks: a b"),
        ("", "c/0.png", "is empty"),
        ("c/0.png", None, "Cannot read .*test.txt"),
    ],
)
def test_bad_lists(tmp_path, train, test, message):
    with pytest.raises(UserError, match=message):
        listed(tmp_path, train, test)
