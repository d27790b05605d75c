import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from clvit.data.images.decoder import Decoding
from clvit.data.labelled import ImageRef
from clvit.inference import feature_cache
from clvit.inference.evaluator import Evaluator
from clvit.inference.feature_cache import FeatureCache
from clvit.runs import experiment
from clvit.runs.plan import make_plan
from tests.helpers import TINY_VIT, numbered_examples, numbers_of, tiny_config
from tests.small_models import small_model, write_digits

IMAGES, PARAMS = numbered_examples(np.zeros(40, int)), {"block": {"kernel": np.ones(3)}}


def computed_for(positions, megabytes=1, setting="", params=PARAMS, side=8):
    """Checks the rows that come back, and returns the images that were not in the cache."""
    computed = []

    def compute(examples):
        for number in numbers_of(examples):
            computed.append(number)
            yield np.full((1, 1000), number, np.float32)

    cache, wanted = FeatureCache(megabytes, Decoding(side)), IMAGES.take(np.array(positions))
    assert cache.embeddings(setting, params, wanted, compute)[:, 0].tolist() == [*positions]
    return computed


def test_each_image_is_computed_once_in_whatever_company(cache):
    assert computed_for([3, 1, 3]) == [3, 1]
    assert computed_for([2, 1, 0, 3]) == [2, 0]
    assert computed_for([0, 1]) == []


@pytest.mark.parametrize(
    "change", [{"setting": "other"}, {"params": {"block": {"kernel": np.zeros(3)}}}, {"side": 9}]
)
def test_nothing_is_shared_across_weights_or_preprocessing(cache, change):
    assert computed_for([0]) == computed_for([0], **change) == [0]


def test_the_least_recently_used_shard_goes_and_no_other_file(cache):
    (cache / "features").mkdir(parents=True)
    (mine := cache / "features/notes.txt").write_bytes(bytes(10**6))
    for start in (0, 10):  # Two of these shards fit.
        computed_for(range(start, start + 10), megabytes=0.1)
    for path in (cache / "features").iterdir():
        os.utime(path, (0, 0))
    assert computed_for([0]) == []
    computed_for(range(20, 30), megabytes=0.1)
    assert computed_for([5, 15, 25]) == [15] and mine.exists()


@pytest.mark.parametrize("place", [0, 60, 190, 2000, -30, slice(500, None), slice(None)])
def test_a_damaged_shard_never_gives_a_wrong_row(cache, place):
    computed_for([1, 2])
    (shard,) = (cache / "features").iterdir()
    content = bytearray(shard.read_bytes())
    content[place] = b"" if isinstance(place, slice) else content[place] ^ 3
    shard.write_bytes(content)
    assert computed_for([1, 2]) in ([], [1, 2])


@pytest.mark.slow
def test_damage_to_any_byte_of_a_shards_headers_is_a_miss(cache):
    computed_for([1])
    (shard,) = (cache / "features").iterdir()
    whole = shard.read_bytes()
    for place in (*range(400), *range(-150, 0)):
        content = bytearray(whole)
        content[place] ^= 1 << place % 8
        for path in shard.parent.iterdir():
            path.unlink()
        shard.write_bytes(content)
        assert computed_for([1]) in ([], [1])


def test_a_folder_that_cannot_be_written_costs_one_warning(cache, caplog, monkeypatch):
    cache.write_text("a file")
    monkeypatch.setattr(feature_cache, "_ROWS_PER_SHARD", 1)
    assert computed_for([0, 1]) == [0, 1] and caplog.text.count("not cached") == 1


def test_runs_at_once_that_evict_each_other_get_their_own_rows(cache, monkeypatch):
    monkeypatch.setattr(feature_cache, "_ROWS_PER_SHARD", 3)
    orders = [np.random.default_rng(seed).permutation(40)[:20].tolist() for seed in range(12)]
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda order: computed_for(order, megabytes=0.05), orders))
    assert 0 < sum(path.stat().st_size for path in cache.rglob("*.npz")) <= 0.05 * 2**20


def test_purging_takes_an_image_out_under_every_backbone(cache):
    for setting in "ab":
        computed_for([0], setting=setting), computed_for([1], setting=setting)
    feature_cache.purge(IMAGES.digests()[:1])
    assert [computed_for([0, 1], setting=setting) for setting in "ab"] == [[0], [0]]


@pytest.fixture
def embedded(cache, monkeypatch):
    """How many images each pass through the network has had."""
    counts, in_batches = [], Evaluator.in_batches

    def spy(evaluator, function, arguments, examples, *rest):
        counts.append(len(examples))
        return in_batches(evaluator, function, arguments, examples, *rest)

    monkeypatch.setattr(Evaluator, "in_batches", spy)
    return counts


def test_other_seeds_tasks_and_heads_cost_no_pass_and_score_the_same(embedded, tmp_path):
    def run(name, *overrides):
        embedded.clear()
        own = "method=frozen", "head=class_mean", "measure.drift=false", *overrides
        return experiment.run(tiny_config(*own, spec=TINY_VIT), tmp_path / name), sum(embedded)

    other, images = ("seed=1", "data.num_tasks=2", "head=fecam"), 6 * (12 + 7)
    assert run("first")[1] == images
    (warm, count), (cold, whole) = (
        run("warm", *other),
        run("cold", *other, "data.feature_cache_mb=0"),
    )
    assert (count, whole) == (0, images) and warm["accuracy_matrix"] == cold["accuracy_matrix"]
    assert run("cropped", "augment.eval_crop=0.5")[1] == images


def test_the_class_token_and_the_joined_embedding_can_share_a_pass(embedded):
    def embeddings(*overrides):
        embedded.clear()
        plan = make_plan(tiny_config("method=frozen", *overrides, spec=TINY_VIT))
        evaluator = plan.setup.evaluator
        rows = evaluator.collect(evaluator.embed, (plan.initial_params(),), plan.dataset.test)
        return rows, sum(embedded)

    cut, first = embeddings("data.cache_joined=true")
    joined, second = embeddings("model.embedding=joined")
    alone, third = embeddings()
    assert (first, second, third) == (6 * 7, 0, 6 * 7)
    np.testing.assert_array_equal(cut, joined[:, : joined.shape[1] // 2])
    np.testing.assert_allclose(cut, alone, atol=1e-5)


def test_a_probe_on_plain_images_trains_on_the_cached_features(embedded, tmp_path):
    plain = "augment.crop=padded", "augment.padding=0", "augment.policy=none", "augment.flip=false"
    plain += "augment.eval_crop=1", "augment.eval_stretch=false"
    probe = "method=frozen", "head=concatenated", "frozen.views=1", "measure.drift=false", *plain

    def run(name, *more):
        embedded.clear()
        results = experiment.run(tiny_config(*probe, *more, spec=TINY_VIT), tmp_path / name)
        return results["first_step"]["loss"], sum(embedded)

    (first, count), again = run("first"), run("again")
    assert count == 6 * (12 + 7) and again == (first, 0)
    assert run("closed_form", "head=class_mean")[1] == run("joint", "data.num_tasks=1")[1] == 0
    assert first == pytest.approx(run("uncached", "data.feature_cache_mb=0")[0], rel=1e-5)


def test_an_image_that_is_shown_turned_is_not_its_array():
    upright, turned = Image.new("RGB", (4, 2)), Image.new("RGB", (4, 2))
    turned.getexif()[ExifTags.Base.Orientation] = 6
    given = np.asarray(upright), upright, turned
    array, *others = (ImageRef("", lambda one=one: one).identify() for one in given)
    assert [other == array for other in others] == [True, False]


def test_learn_keeps_nothing_of_an_image_in_the_cache(cache, tmp_path):
    small_model().learn(write_digits(tmp_path / "digits", dict.fromkeys("01", 6)))
    assert {path.name for path in cache.iterdir()} <= {"graphs", "compiled"}
