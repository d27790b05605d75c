"""Tables of labels, as people and programs write them."""

import json

import openpyxl
import pytest

from clvit.data.images.decoder import Decoding
from clvit.data.sources import datasets, reader, sheets
from clvit.data.sources.hints import Hints
from clvit.errors import UserError
from tests.data.test_layouts import read, stop, warnings
from tests.helpers import write_images

PLAIN = "file,label\n0.png,café\n1.png,wild rose\n2.png,café\n"
RIGHT = {"café": ["images/0.png", "images/2.png"], "wild rose": ["images/1.png"]}


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path, {"images": 3})


def labels(root, content, name="labels.csv", **hints):
    if content is not None:
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = reader.source_at(root / name, Hints(**hints))
    reader.announce(source)
    return {
        label: [image.name.removeprefix(f"{root}/") for image in own]
        for label, own in reader.list_images(source.train).classes.items()
    }


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r").replace("é", "e\u0301"),
        "sep=;\n" + PLAIN.replace(",", ";") + ";\n\n",
        "Flowers, by Ann\n\n" + PLAIN.replace(",", " , "),
        PLAIN.partition("\n")[2],
        PLAIN.replace("file,label", "Bild,Blume"),
        'label,id\ncafé,2.0\n"wild rose",001\ncafé,0\n',
        ",image_id,Species,width\n0,2,café,1\n1,1,wild rose,2\n2,0,café,0\n",
        "path,class_id,class_name\nimages/0.png,7,café\n./1.PNG,3,wild rose\n2.png,7,café\n",
        "path,label\n" + "".join(f"C:\\me\\images\\{row}\n" for row in PLAIN.split("\n")[1:4]),
        "filename, café, wild rose\n0.png, 1, 0\n1.png, 0, 1\n2.png, 1, 0\n",
        "Bild,Blume,Notiz\n0.png,café,blurred\n1.png,wild rose,\n2.png,café\0,\n0.png,café,\n",
    ],
)
def test_ordinary_files(root, caplog, content):
    assert labels(root, content) == RIGHT and not warnings(caplog)


@pytest.mark.parametrize("name", ["猫", "ромашка", "49 ℃, № 54", "🐈", "Ã©"])
def test_utf8_is_never_taken_for_another_encoding(root, name):
    assert [*labels(root, f'file,label\n0.png,"{name}"\n1.png,"{name}"\n')] == [name]


def test_other_formats(root, caplog):
    rows = [line.split(",") for line in PLAIN.splitlines()]
    records = [{"file_name": file, "label": label} for file, label in rows[1:]]
    assert labels(root, "\n".join(map(json.dumps, records)), "metadata.jsonl") == RIGHT
    assert labels(root, json.dumps(records, indent=1), "labels.json") == RIGHT
    assert labels(root, "".join(f"{file} {name}\n" for file, name in rows[1:]), "l.txt") == RIGHT
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Flowers")
    for row in [[], [None, "id", "label"], *([None, k, r[1]] for k, r in enumerate(rows[1:]))]:
        sheet.append(row)
    book.save(root / "labels.xlsx")
    assert labels(root, None, "labels.xlsx") == RIGHT and not warnings(caplog)


@pytest.mark.parametrize(
    ("name", "encoding"), [("café", "cp1252"), ("роза", "cp1251"), ("玫瑰", "gbk")]
)
def test_a_code_page_is_asked_for_and_never_guessed(root, name, encoding):
    content = f"file,label\n0.png,{name}\n1.png,{name}\n".encode(encoding)
    with pytest.raises(UserError, match="--encoding"):
        labels(root, content)
    assert [*labels(root, content, encoding=encoding)] == [name]


@pytest.mark.parametrize("cells", [("3", "10"), ("3.0", "10.0"), ("3.000e+00", "1.000e+01")])
def test_numbers_are_one_class_however_they_are_written(root, cells):
    content = f"id,label\n0,{cells[0]}\n1,{cells[1]}\n2,3\n"
    assert labels(root, content) == {"3": RIGHT["café"], "10": RIGHT["wild rose"]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3.png,", "that have no label: 5 (3.png)"),
        ("3.png,#DIV/0!", "that have no label: 5 (3.png)"),
        ("9.png,café", "whose image is missing"),
        ("3.png,a\n3.png,b", "several labels: 5 (3.png), 6 (3.png)"),
        ("", "1 image(s) have no row"),
    ],
)
def test_rows_that_are_left_out_are_named(tmp_path, caplog, row, message):
    assert labels(write_images(tmp_path, {"images": 4}), PLAIN + row) == RIGHT
    assert message in warnings(caplog)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("wild rose", "rose, wild"), "row 3, has 3 cells"),
        (PLAIN.replace("wild", '"wild'), "row 3: .* quotes"),
        (PLAIN.replace("wild rose", '"[""a"", ""b""]"'), "row 3, has several labels"),
        ("file,colour,shape\n0.png,a,x\n1.png,a,y\n2.png,b,y\n", "--label-column=colour"),
        ("left,right,label\n0.png,1.png,a\n1.png,2.png,b\n", "--path-column=left"),
        ("file,label,side\n0.png,,a\n1.png,,b\n", "has no labels"),
        ("file,label\n0.png,0.25\n1.png,0.5\n", "holds fractions"),
        ("file,label\nx.png,a\ny.png,b\n", "2 of the 2 images .* --images"),
        ("file,label\n", "no rows"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(root, content, message):
    with pytest.raises(UserError, match=message):
        labels(root, content)


def test_hints_settle_it(root):
    write_images(root, {"other": 3})
    content = "a,b,colour,shape\n1,0,x,café\n2,1,x,wild rose\n0,2,y,café\n"
    hints = {"path_column": "b", "label_column": "4"}
    with pytest.raises(UserError, match=r"could be .*images/0.png or .*other/0.png"):
        labels(root, content, **hints)
    assert labels(root, content, images=str(root / "images"), **hints) == RIGHT
    with pytest.raises(UserError, match="Did you mean shape"):
        labels(root, content, path_column="b", label_column="shap")


def test_kaggle_with_the_same_ids_in_both_folders(tmp_path, caplog):
    write_images(tmp_path, {"train": 3, "test": 4})
    (tmp_path / "test.csv").write_text("id\n0\n1\n2\n3\n")
    (tmp_path / "sample_submission.csv").write_text("id,label\n0,a\n1,a\n2,a\n3,a\n")
    found = labels(tmp_path, "id,label\n0,a\n1,b\n2,a\n3,b\n", "train.csv")
    assert found == {"a": ["train/0.png", "train/2.png"], "b": ["train/1.png"]}
    assert read(tmp_path) == [{"a": 2, "b": 1}] and f"{tmp_path}/test has no labels" in caplog.text


def test_splits_by_column_and_by_folder(tmp_path):
    root = write_images(tmp_path / "column", {"images": 3})
    (root / "all.csv").write_text("file,split,label\n0.png,train,a\n1.png,train,b\n2.png,val,a\n")
    hub = write_images(tmp_path / "hub", {"train": 2, "test": 1})
    (hub / "train/metadata.csv").write_text("file_name,label\n0.png,a\n1.png,b\n")
    (hub / "test/metadata.csv").write_text("file_name,label\n0.png,a\n")
    assert read(root) == read(hub) == [{"a": 1, "b": 1}, {"a": 1}]


def test_a_table_that_disagrees_with_the_folders_stops_it(tmp_path, caplog):
    write_images(tmp_path, {"north": 2, "south": 1})
    table = tmp_path / "labels.csv"
    table.write_text("file,label\nnorth/0.png,0\nnorth/1.png,0\nsouth/0.png,1\n")
    assert read(tmp_path) == [{"north": 2, "south": 1}] and not warnings(caplog)
    table.write_text("file,label\nnorth/0.png,a\nnorth/1.png,b\nsouth/0.png,b\n")
    assert "--layout=table" in stop(tmp_path)
    assert read(tmp_path, layout="table") == [{"a": 1, "b": 2}]


@pytest.mark.parametrize(
    ("train", "test", "classes"),
    [
        ("images\\0.png 5\nimages\\1.png 3\n", "images/2.png 5\n", ("3", "5")),
        ("# by Ann\npath,label\nimages/0.png,5\nimages/1.png,3\n", "images/2.png,5\n", ("3", "5")),
        ("images/0.png rose\nimages/1.png lily\n", "images/2.png rose\n", ("lily", "rose")),
    ],
)
def test_lists_of_images_in_one_folder(root, train, test, classes):
    (root / "train.txt").write_text(train)
    (root / "test.txt").write_text(test)
    dataset = datasets.load(str(root), Decoding(8), (f"{root}/train.txt", f"{root}/test.txt"))
    assert (dataset.class_names, dataset.test.labels.tolist()) == (classes, [1])


@pytest.mark.parametrize(("limit", "message"), [("MAX_ROWS", "2 rows"), ("MAX_BYTES", "MB")])
def test_limits(root, monkeypatch, limit, message):
    monkeypatch.setattr(sheets, limit, 2)
    with pytest.raises(UserError, match=f"above the limit of .*{message}"):
        labels(root, PLAIN)
