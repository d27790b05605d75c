"""Sources that could give a wrong model, through the command line."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

from clvit.classifier import saved
from clvit.classifier.groups import Grouping
from clvit.commands import main
from clvit.data.sources import archives, sheets
from tests.small_models import FLAGS, of_embeddings, table_of, write_digits

NOISE = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
COCO = json.dumps({"images": [{"id": k, "file_name": f"{k}.png"} for k in range(12)]})


def png(k):
    Image.fromarray(NOISE[k]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(root, contents):
    """A number stands for an image."""
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(content) if isinstance(content, int) else content.encode())
    return root


def images(folder, numbers=range(12)):
    return {f"{folder}/{k}.png": k for k in numbers}


def table(header, row, numbers=range(12)):
    return "\n".join([header, *map(row, numbers)])


def one_hot(k):
    return f"{k}.png,{int(k % 3 == 0)},{int(k % 3 == 1)},{int(k % 3 == 2)}"


@pytest.fixture
def learn(tmp_path, capsys):
    """Returns each class's number of images, or None after a stop, and all that was printed."""

    def run(*arguments):
        status = main(["learn", str(model := tmp_path / "model"), *map(str, arguments), *FLAGS])
        said = "".join(capsys.readouterr())
        if status:
            assert status == 2
            return None, said
        return dict(zip(saved.load(model).names, saved.image_counts(model), strict=True)), said

    return run


def by_id(k):
    return f"x_{k} {k % 2 + 1} 1"


def in_studio(k):
    return f"{k},1,{'ab'[k % 2]},{k},/data/upload/1/{k:08x}-{k}.png"


def in_split(k):
    return f"{k}.png,a,{['test', 'essai'][k % 2]}"


CLASSES, BOTH = images("a", range(6)) | images("b", range(6, 12)), {"a": 6, "b": 6}
# The files, the images of each class that are learned, and a part of what is said.
READ = {
    "one-hot columns, of which one has a label's heading": (
        images("train") | {"train/_classes.csv": table("filename,W,X,Y", one_hot)},
        {"W": 4, "X": 4, "Y": 4},
        "a column for each class",
    ),
    "a one-hot row with two marks": (
        images(".")
        | {"l.csv": table("file,a,b,other species", one_hot).replace("1,0,0", "1,1,0", 1)},
        {"a": 3, "b": 4, "other species": 4},
        "several labels: 2 (0.png)",
    ),
    "lists of ids, beside masks": (
        {f"images/x_{k}.png": k for k in range(12)}
        | {f"annotations/trimaps/x_{k}.png": k + 20 for k in range(12)}
        | {"annotations/trainval.txt": table("#Image CLASS", by_id, range(8))}
        | {"annotations/test.txt": table("", by_id, range(8, 12))},
        {"1": 4, "2": 4},
        "on 4 images",
    ),
    "class folders, and a split by ids": (
        {f"images/{name}": k for name, k in CLASSES.items()}
        | {"images.txt": table("", lambda k: f"{k + 1} {'ab'[k // 6]}/{k}.png")}
        | {"train_test_split.txt": table("", lambda k: f"{k + 1} {k % 2}")},
        {"a": 3, "b": 3},
        "on 6 images",
    ),
    "class numbers with leading zeros": (
        images("train/00000", range(4))
        | images("train/00001", range(4, 8))
        | images("test", range(8, 12))
        | {"test/truth.csv": table("Filename;ClassId", lambda k: f"{k}.png;{k % 2}", range(8, 12))},
        {"00000": 4, "00001": 4},
        "on 4 images",
    ),
    "Label Studio's CSV": (
        images("images") | {"e.csv": table("annotation_id,annotator,choice,id,image", in_studio)},
        BOTH,
        "the column choice",
    ),
    "a folder of unlabelled images": (CLASSES | images("_unlabeled", [20]), BOTH, "_unlabeled"),
    "masks": (CLASSES | {"a/0_mask.png": 20, "b/6_mask.png": 21}, BOTH, "2 mask(s)"),
    "a licence and sidecars": (
        CLASSES | {"LICENSE.txt": table("", "a/{}.png CC-BY".format), "a/0.json": "{}"},
        BOTH,
        "<class>/<image>",
    ),
}
STOPPED = {
    "lists of tags": (
        images("images") | {"l.csv": table("file,tags", lambda k: f"{k}.png,clear {'ab'[k % 2]}")},
        "several labels",
    ),
    "an unknown split": (images(".") | {"l.csv": table("file,label,split", in_split)}, "essai"),
    "COCO": (images("images") | {"annotations.json": COCO}, "annotations.json is in COCO format"),
    "repeated subfolders": (
        {f"{pet}/{place}/0.png": 0 for pet in ("cat", "dog") for place in ("indoor", "outdoor")},
        "--layout=domains",
    ),
}


@pytest.mark.parametrize("case", READ)
def test_it_is_read(tmp_path, learn, case):
    contents, expected, notice = READ[case]
    counts, said = learn(write(tmp_path / "source", contents))
    assert counts == expected and notice in said


@pytest.mark.parametrize("case", STOPPED)
def test_it_stops_before_any_work(tmp_path, learn, case):
    contents, cause = STOPPED[case]
    counts, said = learn(write(tmp_path / "source", contents))
    assert counts is None and cause in said and not (tmp_path / "model").exists()


@pytest.mark.parametrize("seed", range(24))
def test_a_label_file_that_the_folders_do_not_explain_always_stops_it(tmp_path, learn, seed):
    rng = np.random.default_rng(seed)
    start = rng.choice([0, 2])  # With its folder or without.
    rows = [(path[start:], "xy"[k % 2]) for k, path in enumerate(CLASSES)]
    suffix, content = [
        ("csv", table("file,kind", ",".join, rows)),
        ("tsv", table("", "\t".join, rows)),
        ("txt", table("", " ".join, rows)),
        ("json", json.dumps(dict(rows))),
        ("json", json.dumps({"items": [{"path": path, "y": y} for path, y in rows]})),
        ("jsonl", table("", lambda row: json.dumps({"image": row[0], "label": row[1]}), rows)),
        ("xml", table("<set>", lambda row: '<item file="{}" is="{}"/>'.format(*row), rows)),
        ("yaml", table("", ": ".join, rows)),
    ][seed % 8]
    name = f"{rng.choice(['', 'meta/'])}{rng.choice(['labels', 'gt', 'data', 'Bilder'])}.{suffix}"
    counts, said = learn(source := write(tmp_path / "source", CLASSES | {name: content}))
    assert counts is None and name in said and "--layout=classes" in said
    if not seed:
        assert learn(source, "--layout=classes")[0] == {"a": 6, "b": 6}


def test_a_zip_in_a_code_page(tmp_path, learn, monkeypatch):
    names = "表面傷", "表面汚れ"  # The second byte of 表 is a backslash.
    with monkeypatch.context() as patch, zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        patch.setattr(
            zipfile.ZipInfo, "_encodeFilenameFlags", lambda z: (z.filename.encode("cp932"), 0)
        )
        for k in range(6):
            archive.writestr(f"{names[k % 2]}/{k}.png", png(k))
    counts, said = learn(tmp_path / "a.zip")
    assert counts is None and "--encoding" in said
    assert learn(tmp_path / "a.zip", "--encoding=cp932")[0] == dict.fromkeys(names, 3)


def test_members_get_their_normal_names(tmp_path, learn):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for k, name in enumerate(["ant/1", "/ant/2", "ant/../brain/3", "brain/4"]):
            (entry := tarfile.TarInfo(f"{name}.png")).size = len(png(k))
            archive.addfile(entry, io.BytesIO(png(k)))
    assert learn(tmp_path / "a.tar")[0] == {"ant": 2, "brain": 2}


def test_a_tiff_of_several_pages_is_named(tmp_path, learn):
    source = write(tmp_path / "source", CLASSES)
    tifffile.imwrite(source / "a/stack.tif", NOISE[20:25, ..., 0], photometric="minisblack")
    assert "only the first is read" in learn(source)[1]


def test_several_sources_and_single_files(tmp_path, learn):
    first, second = write(tmp_path / "1", CLASSES), write_digits(tmp_path / "2", {"0": 3, "1": 3})
    assert learn(first, second)[0] == {"0": 3, "1": 3, "a": 6, "b": 6}
    loose = write(tmp_path, {"x.png": 20, "more/y.png": 21})
    counts, said = learn(loose / "x.png")
    assert counts is None and "--label=NAME" in said
    assert learn(loose / "x.png", loose / "more", "--label=c")[0]["c"] == 2


def test_limits_are_refused_before_parsing(tmp_path, learn, monkeypatch):
    with zipfile.ZipFile(tmp_path / "deep.zip", "w") as archive:
        archive.writestr("a/" * 32_000 + "0.png", b"")
    assert f"{archives.MAX_DEPTH} deep" in learn(tmp_path / "deep.zip")[1]
    monkeypatch.setattr(sheets, "MAX_ROWS", 10)
    long = {"cr.csv": "0.png,a\r" * 13, "array.json": json.dumps([{"file": "0.png"}] * 13)}
    for name in long:
        assert "limit of 10 rows" in learn(write(tmp_path, long) / name)[1]


def test_a_group_column_keeps_its_groups_together(tmp_path, learn):
    labels = table("file,label,patient", lambda k: f"{k}.png,{'ab'[k % 2]},p{k // 4}")
    source = write(tmp_path / "source", images("images") | {"labels.csv": labels})
    learn(source, "--label-column=label")
    assert "groups of 12" in learn(source, "--label-column=label", "--group-column=patient")[1]
    write(source, {"labels.csv": labels.replace("\n0.png,a", "\n0.png,b")})
    assert learn(source, "--label-column=label", "--relabel")[0] == {"a": 5, "b": 7}
    assert main(["rebuild", str(tmp_path / "model"), str(source), "--label-column=label"]) == 0
    assert Grouping.of(saved.load(tmp_path / "model").images).sizes().tolist() == [4] * 12


@pytest.mark.parametrize(("clips", "frames"), [(30, 5), (15, 300)])
def test_frames_of_one_clip_share_a_fold(model_dir, clips, frames):
    rng, clip = np.random.default_rng(0), np.arange(clips).repeat(frames)
    width = saved.load(model_dir).images.features.embeddings.shape[1]
    noise = 0.1 * rng.normal(size=(len(clip), width))
    inputs, labels = np.float32(rng.normal(size=(clips, width))[clip] + noise), clip % 3
    assert {*Grouping.of(table_of(inputs, labels)).sizes()} == {frames}
    _, scores = of_embeddings(model_dir, inputs, labels)
    assert len(scores) >= 12 * frames and scores.accuracy < 60  # The labels mean nothing.
