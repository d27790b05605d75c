"""One set of images gives one model, however it is handed over."""

import csv
import dataclasses
import io
import json
import shutil

import numpy as np
import openpyxl
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

import clvit
from clvit.classifier import saved
from clvit.commands import main
from clvit.data import tasks
from tests.helpers import arrays_of, same, tiny_config
from tests.small_models import FLAGS, small_model, write_digits


@dataclasses.dataclass
class ClassLabel:
    names: list


class HubDataset:
    """What is used of `datasets.Dataset`."""

    def __init__(self, rows, names):
        self.rows, self.features = rows, {"img": None, "kind": ClassLabel(names)}
        self.column_names = [*self.features]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, key):
        return [row[key] for row in self.rows] if isinstance(key, str) else self.rows[key]


def random_images(rng):
    """Returns (class, file name, PNG) for each of a few images, as a folder would list them."""
    pool = ["train", "7", "café", "wild rose", "猫", "a,b", "test_tube", "photo"]
    images = []
    for name in sorted(map(str, rng.choice(pool, 3, replace=False))):
        tint = rng.integers(200, size=3)
        for _ in range(rng.integers(3, 6)):
            pixels = np.uint8(tint + rng.integers(56, size=(8, 8, 3)))
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
            images.append((name, f"{len(images):03}.png", png.getvalue()))
    return images


def layouts(root, images, rng):
    """Writes the images in each layout. Yields its path and the options that it needs."""

    def write(case, *patterns):
        for pattern in patterns:
            for name, file, content in images:
                path = root / case / pattern.format(name) / file
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return root / case

    def table(path, header, spell=str, **dialect):
        rows = [(spell(images[k][1]), images[k][0]) for k in rng.permutation(len(images))]
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, **dialect).writerows([*filter(None, [header]), *rows])
        return rows

    yield (plain := write("plain", "{}")), {}
    yield write("nested", "{}/images"), {}
    yield write("wrapped", "flowers/{}"), {}
    yield write("splits", "training_set/{}", "test_set/{}"), {}
    yield write("doubled", "seg_train/seg_train/{}", "seg_test/seg_test/{}"), {}
    yield write("domains", "art/{}"), {"layout": "domains"}
    yield write("inside", "{}/train", "{}/val"), {"layout": "splits-in-classes"}
    table(write("tiny", "train/{}/images", "val/images") / "val/val.txt", None, delimiter="\t")
    yield root / "tiny", {}
    table(write("hub", ".") / "metadata.csv", ("file_name", "label"))
    yield root / "hub", {}
    kaggle = write("kaggle", "train_images", "test_images")
    table(kaggle / "train.csv", ("id", "label"), lambda file: file.removesuffix(".png"))
    yield kaggle, {}
    for folder, kind in ((plain, "zip"), (plain, "tar"), (kaggle, "gztar")):
        yield shutil.make_archive(str(root / kind), kind, root, folder.name), {}
    flat = write("flat", "images")
    rows = table(root / "labels.tsv", ("x", "y"), delimiter="\t")
    packed = shutil.make_archive(str(root / "flat"), "zip", flat)
    yield root / "labels.tsv", {"images": packed, "path_column": "x", "label_column": "y"}
    lines = (json.dumps({"image": file, "class": name}) for file, name in rows)
    (flat / "labels.jsonl").write_text("\n".join(lines))
    yield flat / "labels.jsonl", {}
    book = openpyxl.Workbook()
    for row in [("File", "Label"), *rows]:
        book.active.append(row)
    book.save(flat / "labels.xlsx")
    yield flat / "labels.xlsx", {}
    yield from exports(root, images, write)


def exports(root, images, write):
    """Yields the images as other tools and the classic benchmarks ship them."""
    order = sorted({name for name, _, _ in images})

    def lines(path, rows, delimiter=","):
        path.parent.mkdir(exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)

    marks = [(file, *(int(name == one) for one in order)) for name, file, _ in images]
    lines(write("roboflow", "train") / "train/_classes.csv", [("filename", *order), *marks])
    yield root / "roboflow", {}
    tasks = [
        {
            "data": {"image": f"/data/upload/1/{k:08x}-{file}"},
            "annotations": [{"result": [{"from_name": "choice", "value": {"choices": [name]}}]}],
        }
        for k, (name, file, _) in enumerate(images)
    ]
    (write("studio", "images") / "export.json").write_text(json.dumps(tasks))
    yield root / "studio", {}
    listed = "".join(f"{file.removesuffix('.png')} {name}\n" for name, file, _ in images)
    (write("pets", "images") / "annotations").mkdir()
    (root / "pets/annotations/trainval.txt").write_text(listed, "utf-8")
    yield root / "pets", {}
    numbered = {
        "images": [file for _, file, _ in images],
        "image_class_labels": [order.index(name) + 1 for name, _, _ in images],
        "classes": order,
    }
    for stem, cells in numbered.items():
        text = "".join(f"{k} {cell}\n" for k, cell in enumerate(cells, start=1))
        (write("cub", "images") / f"{stem}.txt").write_text(text, "utf-8")
    yield root / "cub", {}
    records = [{"image": {"bytes": png}, "label": order.index(name)} for name, _, png in images]
    about = {"info": {"features": {"label": {"names": order, "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(records, metadata={"huggingface": json.dumps(about)})
    parquet.write_table(table, root / "train-00000-of-00001.parquet")
    yield root / "train-00000-of-00001.parquet", {}
    for name, file, _ in images:
        (write("shard", ".") / file).with_suffix(".cls").write_text(name, "utf-8")
    yield shutil.make_archive(str(root / "shard"), "tar", root / "shard"), {}


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_every_layout_gives_the_same_model(tmp_path, seed):
    images = random_images(rng := np.random.default_rng(seed))
    names, _, contents = zip(*images, strict=True)
    order = [*map(str, rng.permutation(sorted({*names})))]
    rows = [{"img": {"bytes": png}, "kind": order.index(name)} for name, _, png in images]
    ways = [
        *layouts(tmp_path, images, rng),
        ([tmp_path / "plain", tmp_path / "roboflow"], {}),
        (contents, {"labels": names}),
        (zip(contents, names, strict=True), {}),
        ({key: [png for name, _, png in images if name == key] for key in order}, {}),
        ({"train": HubDataset(rows, order)}, {}),
    ]
    (first := small_model()).learn(tmp_path / "plain")
    assert first.classes == sorted({*names})
    for source, options in ways:
        (model := small_model()).learn(source, **options)
        assert model.classes == first.classes, source
        ours, theirs = (arrays_of(one._model) for one in (model, first))
        for column in ("routes", "sources", "paths", "stamps"):
            ours["learned"].pop(column, None), theirs["learned"].pop(column, None)
        assert same(ours, theirs), source
        assert model._model.temperature == first._model.temperature, source
    # Arrays have no file, and so other digests, which draw other folds for the calibration.
    (model := small_model()).learn(np.stack([Image.open(io.BytesIO(c)) for c in contents]), names)
    assert same(model._model.statistics, first._model.statistics)


def test_a_run_reads_every_layout_alike(tmp_path):
    images = random_images(rng := np.random.default_rng(3))
    expected = sorted(
        (name, np.asarray(Image.open(io.BytesIO(png))).tobytes()) for name, _, png in images
    )
    for source, options in layouts(tmp_path, images, rng):
        keys = (f"data.{key}={value}" for key, value in {"source": source, **options}.items())
        dataset = tasks.open_dataset(tiny_config(*keys, "data.class_order=()"))
        found = {
            (dataset.class_names[label], split.read(place).tobytes())
            for split in (dataset.train, dataset.test)
            for place, label in enumerate(split.labels)
        }
        assert sorted(found) == expected, source


def test_commands_take_tables_and_archives(tmp_path, capsys):
    photos = write_digits(tmp_path / "photos", dict.fromkeys("01", 4))
    archive = shutil.make_archive(str(photos), "zip", photos)
    rows = (f"{digit}/{k}.png;x;digit {digit}\n" for digit in "01" for k in range(4))
    (table := tmp_path / "labels.csv").write_text(listed := "a;b;c\n" + "".join(rows))
    model, hints = str(tmp_path / "model"), [f"--images={archive}", "--label-column=c"]
    assert main(["learn", model, str(table), hints[0], *FLAGS]) == 2
    assert "--label-column=b" in capsys.readouterr().err
    assert main(["learn", model, str(table), *hints, *FLAGS]) == 0
    out, err = capsys.readouterr()
    assert "digit 0 (4), digit 1 (4)" in out and err.index("Reading") < err.index("Learning")
    others = write_digits(tmp_path / "others", dict.fromkeys("01", 4), start=100)
    (table := tmp_path / "others.csv").write_text(listed.replace("/", "/10"))
    hints[0] = f"--images={shutil.make_archive(str(others), 'zip', others)}"
    assert main(["evaluate", model, str(table), *hints, "--format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["images_by_class"] == {"digit 0": 4, "digit 1": 4}
    assert main(["predict", model, str(photos)]) == 0
    from_folder = capsys.readouterr().out
    assert main(["predict", model, archive]) == 0
    assert capsys.readouterr().out == from_folder.replace(str(photos), archive)
    assert main(["explain", model, f"{archive}/1/2.png", f"--out={tmp_path}/out"]) == 0
    assert (tmp_path / "out/2.attention.png").exists()
    assert main(["predict", model, f"{archive}/9.png"]) == 2


def test_json_has_all_that_the_text_has(model_dir, held_out, tmp_path, capsys):
    folder = shutil.copytree(held_out, tmp_path / "test")
    (folder / "1/100.png").rename(folder / "4/misfiled.png")
    paths = sorted(folder.rglob("*.png"))
    answers = clvit.load(model_dir).predict(paths)
    pairs = [(path.parent.name, one.label) for path, one in zip(paths, answers, strict=True)]
    assert main(["evaluate", str(model_dir), str(folder), "--format=json"]) == 0
    result = json.loads(capsys.readouterr().out)
    confusions = {(one["label"], one["taken_for"]): one["images"] for one in result["confusions"]}
    assert confusions == {pair: pairs.count(pair) for pair in pairs if pair[0] != pair[1]} != {}
    assert result["images_by_addition"] == {"1": 39, "2": 41}
    right = sum(truth == answer for truth, answer in pairs if truth in "46")
    assert result["by_addition"]["2"] == pytest.approx(100 * right / 41)


@pytest.mark.parametrize(("twins", "classes"), [("same", 1), ("different", 2)])
def test_twins_stop_it_until_a_flag_says_what_they_are(tmp_path, capsys, twins, classes):
    model = str(tmp_path / "model")
    assert main(["learn", model, str(write_digits(tmp_path / "a", {"0 rose": 3})), *FLAGS]) == 0
    assert "only one class, 0 rose" in capsys.readouterr().err
    assert main(["learn", model, str(write_digits(tmp_path / "b", {"0\xa0rose ": 3}, 3))]) == 0
    more = str(write_digits(tmp_path / "c", {"0 Roses": 3}, start=9))
    assert main(["learn", model, more]) == 2 and f"--twins={twins}" in capsys.readouterr().err
    assert main(["learn", model, more, f"--twins={twins}"]) == 0
    assert saved.load(tmp_path / "model").classes == ["0 rose", "0 Roses"][:classes]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((3, 8, 8, 3), np.uint8), "ab"), "one label for each"),
        ((np.zeros((3, 8, 8, 3), np.uint8), [0, 1]), "3 images and 2 labels"),
        ((np.zeros((2, 8, 8, 3), np.uint8), np.eye(2)), "argmax"),
        ((np.zeros((2, 8, 8, 3), np.uint8), [0.5, 1]), "whole number"),
        ((np.zeros((2, 8, 8, 3), np.uint8),), "have no labels"),
        ((HubDataset([{"img": b"", "kind": -1}], ["a"]),), "no image with a label"),
    ],
)
def test_mistakes_with_images_in_memory(arguments, message):
    with pytest.raises(clvit.UserError, match=message):
        small_model().learn(*arguments)


def test_a_stream_that_fills_one_frame_again_gets_each_frames_answer(model_dir, held_out):
    pictures = [np.array(Image.open(held_out / name / "100.png")) for name in "0146"]

    def camera():
        frame = np.empty_like(pictures[0])
        for picture in pictures:
            frame[:] = picture
            yield frame

    assert [one.label for one in clvit.load(model_dir).predict(camera())] == [*"0146"]
