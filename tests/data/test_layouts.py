"""What a folder's subfolders are taken to be."""

import pytest

from clvit.data.sources import archives, names, reader
from clvit.data.sources.hints import Hints
from clvit.errors import UserError
from tests.helpers import write_images


def read(path, known=(), **hints):
    """Returns the number of images in each class, for each split."""
    source = reader.source_at(path, Hints(**hints), known)
    reader.announce(source)
    splits = filter(None, (source.train, source.test))
    listings = (reader.list_images(split, for_scoring=split is source.test) for split in splits)
    return [{name: len(own) for name, own in one.classes.items()} for one in listings]


def tree(root, *folders):
    return write_images(root, dict.fromkeys(folders, 1))


def stop(path, known=()):
    with pytest.raises(UserError) as raised:
        read(path, known)
    return str(raised.value)


def warnings(caplog):
    return "\n".join(one.getMessage() for one in caplog.records if one.levelname == "WARNING")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("train", "dev"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("dataset/train", "dataset/test"),
        ("pets/v2/Training Data", "pets/v2/Validation Data"),
        ("TrainImages", "TestImages"),
        ("trainset/images", "holdout/images"),
        ("my_train_pets", "final_eval"),
    ],
)
def test_splits_under_many_names(tmp_path, caplog, train, test):
    write_images(tmp_path, {f"{train}/a": 3, f"{train}/b": 2, f"{test}/a": 1, f"{test}/b": 1})
    assert read(tmp_path) == [{"a": 3, "b": 2}, {"a": 1, "b": 1}]
    assert not warnings(caplog)


@pytest.mark.parametrize(
    "folders",
    [
        ["bullet_train", "test_tube"],
        ["bullet_train/images", "test_tube/images", "cat/images"],
        ["train/steam", "train/diesel", "bus"],
        ["cat/indoor", "dog/indoor"],
        ["animals/cat", "animals/dog", "vehicles/car", "vehicles/bus"],
        ["photo", "sketch"],
    ],
)
def test_classes_that_only_look_like_something_else(tmp_path, caplog, folders):
    assert [*read(tree(tmp_path, *folders))[0]] == sorted({one.split("/")[0] for one in folders})
    assert not warnings(caplog)


@pytest.mark.parametrize("inside", ["", "/images"])
def test_domains_are_never_classes_in_silence(tmp_path, caplog, inside):
    tree(tmp_path, *(f"{one}{inside}/{name}" for one in ("art", "photo") for name in "abc"))
    assert "--layout=classes: the classes are art, photo" in stop(tmp_path)
    assert "--layout=domains: the classes are a, b, c" in stop(tmp_path)
    assert read(tmp_path, layout="classes") == [{"art": 3, "photo": 3}]
    pooled = [dict.fromkeys("abc", 2)]
    assert read(tmp_path, layout="domains") == read(tmp_path, known="ab") == pooled
    assert not warnings(caplog)


def test_domains_inside_splits_and_around_them(tmp_path):
    places = [(s, d, c) for s in ("train", "val") for d in ("art", "photo") for c in "ab"]
    inside = tree(tmp_path / "inside", *map("/".join, places))
    around = tree(tmp_path / "around", *(f"{d}/{s}/{c}" for s, d, c in places))
    for root in (inside, around):
        assert "--layout=domains" in stop(root)
        assert read(root, layout="domains") == [{"a": 2, "b": 2}] * 2


def test_splits_of_unknown_names_and_inside_classes(tmp_path):
    write_images(tmp_path / "es", {"ensayo/a": 1, "ensayo/b": 1, "entreno/a": 2, "entreno/b": 3})
    assert "--layout=splits:" in stop(tmp_path / "es")
    assert read(tmp_path / "es", layout="splits") == [{"a": 2, "b": 3}, {"a": 1, "b": 1}]
    write_images(tmp_path / "in", {"a/train": 2, "a/test": 1, "b/train": 3, "b/test": 1})
    assert "--layout=splits-in-classes" in stop(tmp_path / "in")
    assert read(tmp_path / "in", layout="splits-in-classes") == [{"a": 2, "b": 3}, {"a": 1, "b": 1}]


@pytest.mark.parametrize(
    ("folders", "classes", "is_in_doubt"),
    [
        (["batch2/lily", "batch2/iris"], ["iris", "lily"], False),
        (["from Ann/rose", "from Ann/iris"], ["iris", "rose"], False),
        (["march/rose"], ["rose"], False),
        (["rose/red", "rose/white"], ["rose"], False),
        (["lily/red", "lily/white"], ["lily"], True),
    ],
)
def test_one_folder_added_to_a_model(tmp_path, folders, classes, is_in_doubt):
    tree(tmp_path, *folders)
    if not is_in_doubt:
        assert [*read(tmp_path, known=["daisy", "rose"])[0]] == classes
    else:
        assert "--layout=domains" in stop(tmp_path, ["daisy", "rose"])
        assert [*read(tmp_path, ["rose"], layout="domains")[0]] == ["red", "white"]
        assert [*read(tmp_path, ["rose"], layout="classes")[0]] == classes


def test_tiny_imagenet(tmp_path, caplog):
    write_images(
        tmp_path, {"train/n1/images": 2, "train/n2/images": 2, "val/images": 3, "test/images": 1}
    )
    (tmp_path / "words.txt").write_text("n1\tgoldfish, Carassius\nn2\tcat\n")
    (tmp_path / "train/n1/n1_boxes.txt").write_text("0.png\t0\t0\t7\t7\n")
    boxes = [f"{k}.png\t{name}\t{k}\t0\t7\t7\n" for k, name in enumerate(["n2", "n1", "n2"])]
    (tmp_path / "val/val_annotations.txt").write_text("".join(boxes))
    assert read(tmp_path) == [{"n1": 2, "n2": 2}, {"n1": 1, "n2": 2}]
    assert f"{tmp_path}/test has no labels" in caplog.text and not warnings(caplog)


def test_test_folders_without_labels_or_without_a_class(tmp_path, caplog):
    counts = {"train/a": 2, "train/b": 2, "test/unknown": 3, "val/a": 1, "val/b": 0, "extra/a": 1}
    assert read(write_images(tmp_path, counts)) == [{"a": 2, "b": 2}, {"a": 1}]
    assert f"lack of images: {tmp_path}/val/b" in warnings(caplog)
    assert f"Left out {tmp_path}/extra" in warnings(caplog)


@pytest.mark.parametrize("splits", [("train", "test"), ("train_images", "test_images")])
def test_splits_without_labels_are_not_classes(tmp_path, splits):
    with pytest.raises(UserError, match=r"(?s)no table gives its labels.*--layout=classes"):
        read(tree(tmp_path, *splits))
    assert sorted(read(tmp_path, layout="classes")[0]) == sorted(splits)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="more than 100 deep"):
        read(tree(tmp_path / "deep", "b", "a" + "/c" * (archives.MAX_DEPTH + 1)))
    monkeypatch.setattr(reader, "MAX_CLASSES", 2)
    with pytest.raises(UserError, match="3 classes, and the limit is 2"):
        read(tree(tmp_path / "wide", *"abc"))


def test_twins():
    new = ["Roses", "daisy ", "Sun_flower", "rose", "1-2", "12", "-1", "1", "tulip", "TULIP."]
    assert names.twins(new, ["roses", "daisy", "sun flower"]) == {
        "Roses": "roses",
        "daisy ": "daisy",
        "Sun_flower": "sun flower",
        "rose": "roses",
        "TULIP.": "tulip",
    }
