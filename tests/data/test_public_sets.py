"""Public data sets and exports in miniature, laid out as they ship."""

import io
import json
import tarfile

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from clvit.data.sources import sheets
from tests.data.test_layouts import read, stop

Image.new("RGB", (8, 8)).save(_buffer := io.BytesIO(), "PNG")
PNG = _buffer.getvalue()
ONE_EACH = {"ant": 1, "bee": 1}
NUMBERED = {"0": 1, "1": 1}


def lay_out(root, images, files=None):
    for name, content in (dict.fromkeys(images.split(), PNG) | (files or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def shard():
    members = {"a.png": PNG, "a.cls": b"0", "b.png": PNG, "b.cls": b"1"}
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize(
    "shards", [("train/0.tar", "test/0.tar"), ("train/train-0.tar", "train/val-0.tar")]
)
def test_webdataset_test_shards_are_not_learned(tmp_path, shards):
    assert read(lay_out(tmp_path, "preview.png", dict.fromkeys(shards, shard()))) == [NUMBERED] * 2


def test_hugging_face_configurations_are_not_pooled(tmp_path):
    table = pa.table({"image": [{"bytes": PNG}] * 2, "label": ["ant", "bee"]})
    parquet.write_table(table, file := io.BytesIO())
    paths = [f"{one}/{split}-0.parquet" for one in ("crop", "full") for split in ("train", "test")]
    lay_out(tmp_path, "", dict.fromkeys(paths, file.getvalue()))
    assert "Give one of them" in stop(tmp_path)
    assert read(tmp_path / "full") == [ONE_EACH] * 2


@pytest.mark.parametrize(
    ("heading", "values"),
    [("is_valid", "False False True"), ("partition", "0 0 2"), ("stage", "train test gallery")],
)
def test_a_split_column_is_never_ignored(tmp_path, heading, values):
    rows = "".join(f"{k}.png,ant,{value}\n" for k, value in enumerate(values.split()))
    lay_out(tmp_path, "0.png 1.png 2.png", {"labels.csv": f"file,label,{heading}\n{rows}"})
    assert "no split that clvit knows" in stop(tmp_path)


def test_a_validation_table_in_the_training_folder(tmp_path):
    tables = {
        f"train/{split}.csv": f"file,label\n{one}.png,ant\n{other}.png,bee\n"
        for split, one, other in [("train", *"ab"), ("val", *"cd")]
    }
    lay_out(tmp_path, "train/a.png train/b.png train/c.png train/d.png test/e.png", tables)
    assert read(tmp_path) == [ONE_EACH] * 2


def test_captions_are_no_labels(tmp_path):
    images = ["ant/a.png", "ant/b.png", "bee/c.png", "bee/d.png"]
    rows = "".join(f"{path},photo {k}\n" for k, path in enumerate(images))
    lay_out(tmp_path, " ".join(images), {"metadata.csv": f"file_name,text\n{rows}"})
    assert read(tmp_path) == [{"ant": 2, "bee": 2}]


def test_sun397(tmp_path):
    images = "a/abbey/p.png a/airport/indoor/q.png b/bar/r.png b/bow_window/indoor/s.png"
    lay_out(tmp_path, images, {"Training_01.txt": "".join(f"/{x}\n" for x in images.split())})
    assert "--layout=domains: the classes are abbey, airport" in stop(tmp_path)
    classes = ["abbey", "airport/indoor", "bar", "bow_window/indoor"]
    assert [*read(tmp_path / "Training_01.txt")[0]] == classes


def test_places365(tmp_path):
    images = "data_256/a/ant/1.png data_256/b/bee/1.png val_256/v1.png val_256/v2.png"
    lists = {"train.txt": "/a/ant/1.png 0\n/b/bee/1.png 1\n", "val.txt": "v1.png 0\nv2.png 1\n"}
    assert read(lay_out(tmp_path, images, lists)) == [NUMBERED] * 2


def test_caltech101(tmp_path):
    outlines = {f"Annotations/ant/annotation_{k:04}.mat": b"\0" for k in range(31)}
    lay_out(tmp_path, "101_Objects/ant/a.png 101_Objects/bee/b.png", outlines)
    assert read(tmp_path) == [ONE_EACH]


def test_the_way_to_ignore_a_file_gives_the_same_classes(tmp_path):
    lay_out(tmp_path, "dogs/ant/a.png dogs/bee/b.png", {"train_list.mat": b"\0"})
    assert f"--layout=classes, with {tmp_path}/dogs as the source" in stop(tmp_path)
    assert read(tmp_path / "dogs", layout="classes") == [ONE_EACH]


def test_imagenet_from_kaggle(tmp_path):
    images = " ".join(
        f"ILSVRC/Data/CLS-LOC/{x}.png" for x in ("train/ant/a", "train/bee/b", "val/c")
    )
    boxes = {f"ILSVRC/Annotations/CLS-LOC/{x}/a.xml": "<annotation>" for x in ("train/ant", "val")}
    assert read(lay_out(tmp_path, images, boxes), layout="splits") == [ONE_EACH]


def test_nih_chest_x_rays(tmp_path):
    rows = "a.png,ant,1\nb.png,bee,1\nc.png,ant,2\nd.png,bee,3\n"
    files = {
        "Data_Entry.csv": f"Image Index,Finding Labels,Patient\n{rows}",
        "train_val_list.txt": "a.png\nb.png\n",
        "test_list.txt": "c.png\nd.png\n",
    }
    lay_out(tmp_path, " ".join(f"images/{x}.png" for x in "abcd"), files)
    assert "--label-column='Finding Labels'" in stop(tmp_path)
    assert read(tmp_path, label_column="Finding Labels") == [ONE_EACH] * 2


def test_domainnet(tmp_path):
    places = [(domain, split) for domain in ("art", "real") for split in ("train", "test")]
    lists = {f"{d}_{s}.txt": f"{d}/ant/{s}.png 0\n{d}/bee/{s}.png 1\n" for d, s in places}
    lay_out(tmp_path, " ".join(x for own in lists.values() for x in own.split()[::2]), lists)
    assert "and so any splits there" in stop(tmp_path)
    assert read(tmp_path, layout="table") == [{"0": 2, "1": 2}] * 2


def test_lists_whose_names_are_one_word(tmp_path):
    lists = {"trainlist.txt": "ant/a.png\nbee/b.png\n", "testlist.txt": "ant/c.png\nbee/d.png\n"}
    assert read(lay_out(tmp_path, " ".join(lists.values()), lists)) == [ONE_EACH] * 2


@pytest.mark.parametrize("spelled", ["é", "/data/upload/1/0a1b2c3d-%C3%A9"])
def test_label_studio_with_escaped_names(tmp_path, spelled):
    tasks = [
        {"image": f"{spelled}{k}.png", "choice": name, "annotator": 1, "annotation_id": k + 5}
        for k, name in enumerate(ONE_EACH)
    ]
    lay_out(tmp_path, "images/é0.png images/é1.png", {"project-1.json": json.dumps(tasks)})
    assert read(tmp_path) == [ONE_EACH]


def test_rows_are_counted_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_ROWS", 2)
    monkeypatch.delattr(sheets, "kept")
    lay_out(tmp_path, "", {"labels.csv": "file,label\ra.png,a\rb.png,b\rc.png,c"})
    assert "limit of 2 rows" in stop(tmp_path / "labels.csv")
