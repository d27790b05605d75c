import os
import shutil
from pathlib import Path

import pytest

from clvit.data.images import decoder
from clvit.data.images.decoder import Decoding
from clvit.data.sources import datasets, reader
from clvit.data.sources.hints import Hints
from clvit.errors import UserError
from tests.helpers import shared_data, write_images


def contents(examples):
    return [examples.read(i).tobytes() for i in range(len(examples))]


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "valid")])
def test_train_and_test_folders(tmp_path, train, test):
    write_images(
        tmp_path, {f"{train}/b": 3, f"{train}/a/nested": 2, f"{test}/a": 1, f"{test}/b": 2}
    )
    dataset = datasets.load(str(tmp_path), Decoding(16))
    assert dataset.class_names == ("a", "b")
    assert dataset.train.labels.tolist() == [0, 0, 1, 1, 1]
    assert dataset.test.labels.tolist() == [0, 1, 1]


def test_a_class_may_be_called_train(tmp_path):
    write_images(tmp_path, {"bus": 5, "train": 5})
    assert datasets.load(str(tmp_path), Decoding(16)).class_names == ("bus", "train")


def test_a_seeded_split_ignores_the_listing_order(tmp_path, monkeypatch):
    write_images(tmp_path, {"a": 10, "b": 15})
    first, iterdir = datasets.load(str(tmp_path), Decoding(16)), Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: reversed([*iterdir(folder)]))
    second = datasets.load(str(tmp_path), Decoding(16))
    assert first.test.labels.tolist() == [0, 0, 1, 1, 1]
    assert contents(first.test) == contents(second.test)
    assert len({*contents(first.train), *contents(first.test)}) == 25


def test_clutter_is_passed_over_and_broken_files_are_named(tmp_path, caplog):
    write_images(tmp_path, {"a": 5, "b": 5, ".thumbnails": 1, "__MACOSX": 1})
    for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt", "README", "broken.jpg"):
        (tmp_path / "a" / name).write_text("not an image")
    (tmp_path / "a" / "cut.PNG").write_bytes((tmp_path / "a" / "0.png").read_bytes()[:100])
    (tmp_path / "a" / "gone.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "a" / "pipe")
    dataset = datasets.load(str(tmp_path), Decoding(16))
    assert (dataset.class_names, len(dataset.train) + len(dataset.test)) == (("a", "b"), 10)
    assert all(text in caplog.text for text in ("broken.jpg", "cut.PNG", "gone.jpg", "3 file(s)"))


def test_links_are_followed_but_not_in_circles(tmp_path, caplog):
    write_images(tmp_path, {"set/a": 2, "elsewhere": 3})
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/again").symlink_to(tmp_path / "set/a")
    (tmp_path / "set/a/siblings").symlink_to("..")
    (tmp_path / "set/a/all").symlink_to("../..")
    (tmp_path / "set/itself").symlink_to(".")
    listing = reader.list_images(reader.source_at(tmp_path / "set", Hints()).train)
    assert {name: len(own) for name, own in listing.classes.items()} == {"a": 2, "b": 3}
    for link in ("a/again", "a/siblings", "a/all", "itself"):
        assert caplog.text.count(f"Passed over {tmp_path}/set/{link}: it links back") == 1


def test_a_run_reads_a_file_again_only_when_it_has_changed(tmp_path, cache, monkeypatch):
    folder, opened, read = write_images(tmp_path / "set", {"a": 2}), [], Path.read_bytes
    datasets.load(str(folder), decoder.Decoding(8, "0:255"))
    (folder / "a/0.png").unlink()
    shutil.copy2(folder / "a/1.png", folder / "a/0.png")
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path.name) or read(path))
    dataset = datasets.load(str(folder), decoder.Decoding(8, "0:255"))
    assert dataset.train.digests() == dataset.test.digests()
    assert [name for name in opened if name.endswith(".png")] == ["0.png"]


@pytest.mark.parametrize("damage", [b"", b"[1]", b"\xff" * 9, slice(0, -3), 20])
def test_a_damaged_scan_entry_is_ignored(tmp_path, cache, damage):
    folder = str(write_images(tmp_path / "set", {"a": 5}))
    expected = datasets.load(folder, decoder.Decoding(8)).sha256()
    (entry,) = cache.glob("scans/*.stamps")
    content = bytearray(entry.read_bytes())
    if isinstance(damage, int):
        content[damage] ^= 1
    else:
        content = content[damage] if isinstance(damage, slice) else damage
    entry.write_bytes(content)
    assert datasets.load(folder, decoder.Decoding(8)).sha256() == expected


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({}, "holds no class folders. Expected"),
        ({"a": 2, "empty": 0}, "empty holds no images. Expected"),
        ({"train/a": 2, "test/z": 1}, "lacks: z"),
    ],
)
def test_bad_layouts(tmp_path, counts, message):
    with pytest.raises(UserError, match=message):
        datasets.load(str(write_images(tmp_path, counts)), Decoding(16))


def test_real_photographs():
    dataset = datasets.load(str(shared_data("flowers")), Decoding(64))
    assert (len(dataset.class_names), len(dataset.train), len(dataset.test)) == (5, 160, 40)
    assert min(dataset.train.read(0).shape[:2]) == 64
