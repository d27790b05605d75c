import concurrent.futures
import importlib.util
import io
import json
import time

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from clvit.data.images.decoder import Decoding
from clvit.data.sources import datasets
from clvit.errors import UserError
from clvit.storage import files


class ClvitShades(tfds.core.GeneratorBasedBuilder):
    """Palette PNGs whose red is 100 times their label. As in ImageNet, test labels are hidden."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(),
            "kind": tfds.features.ClassLabel(names=list("abc")),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("photo", "kind"),
        )

    def _split_generators(self, dl_manager):
        splits = {"train": [0, 1, 2] * 4, "validation": [0, 1, 2], "test": [-1]}
        return {name: self._generate_examples(labels) for name, labels in splits.items()}

    def _generate_examples(self, labels):
        for key, label in enumerate(labels):
            image, png = Image.new("P", (5, 9)), io.BytesIO()
            image.putpalette([100 * max(label, 0), 10, 50])
            image.save(png, "png")
            yield key, {"photo": png.getvalue(), "kind": label}


class ClvitArrays(ClvitShades):
    """tfds encodes arrays with TensorFlow."""

    def _generate_examples(self, labels):
        yield 0, {"photo": np.zeros((2, 2, 3), np.uint8), "kind": 0}


class ClvitWords(ClvitShades):
    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)


def assert_is_shades(dataset):
    assert (dataset.class_names, len(dataset.train), len(dataset.test)) == (("a", "b", "c"), 12, 3)
    for examples in (dataset.train, dataset.test):
        for i, label in enumerate(examples.labels):
            assert examples.read(i)[0, 0].tolist() == [100 * label, 10, 50]


def test_a_set_by_name_is_prepared_once(cache, monkeypatch):
    assert_is_shades(datasets.load("clvit_shades", Decoding(16)))
    monkeypatch.delattr(ClvitShades, "_generate_examples")
    assert_is_shades(datasets.load("clvit_shades", Decoding(16)))


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A TFDS_DATA_DIR that holds ClvitShades as TFRecords."""
    builder = ClvitShades(data_dir=tmp_path / "lab", file_format="array_record")
    builder.download_and_prepare()
    folder = tmp_path / "lab" / "clvit_shades" / "1.0.0"
    for shard in list(folder.glob("*.array_record-*")):
        writer = RecordWriter(str(shard).replace(".array_record", ".tfrecord"))
        for record in ArrayRecordDataSource(str(shard)):
            writer.write(record)
        writer.close()
        shard.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "lab"))
    monkeypatch.delattr(ClvitShades, "_generate_examples")
    return folder


def test_tfrecords_are_converted_once_and_left_untouched(lab, cache):
    def stamps(root):
        return {path: path.stat().st_mtime_ns for path in root.rglob("*")}

    before = stamps(lab.parents[1])
    assert_is_shades(datasets.load("clvit_shades", Decoding(16)))
    converted = stamps(cache)
    assert_is_shades(datasets.load(str(lab), Decoding(16)))
    assert stamps(cache) == converted
    assert stamps(lab.parents[1]) == before


def test_a_truncated_tfrecord_is_refused(lab, cache):
    (shard,) = lab.glob("*-train.tfrecord-*")
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(UserError, match="holds 11 of its 12 records"):
        datasets.load("clvit_shades", Decoding(16))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("clvit_arrays", r"pip install '\.\[tensorflow\]'"),
        ("clvit_words", "not an image-classification set"),
        ("cifar1000", "cifar1000 is neither .* Did you mean cifar100"),
        ("./no/such/folder", "does not exist"),
        ("my photos", "my photos"),
    ],
)
def test_unusable_sources(cache, source, message):
    with pytest.raises(UserError, match=message):
        datasets.load(source, Decoding(16))


def test_runs_that_start_together_build_an_index_once(tmp_path):
    builds = []

    def build(path):
        builds.append(path)
        path.write_text("half")
        time.sleep(0.2)
        path.write_text("whole")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: files.build_once(tmp_path / "index", build).read_text(), range(4))
    assert (list(seen), len(builds)) == (["whole"] * 4, 1)


def test_all_that_imagenet_needs_is_said_in_one_message(cache):
    with pytest.raises(UserError) as refusal:
        datasets.load("imagenet2012", Decoding(16))
    needs = ["data.source=PATH", "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"]
    needs += [str(cache / "tfds/downloads/manual")]
    needs += [] if importlib.util.find_spec("tensorflow") else ["'.[tensorflow]'"]
    assert [need for need in needs if need not in str(refusal.value)] == []
