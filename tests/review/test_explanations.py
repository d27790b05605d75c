"""The evidence adds up, lies where the class is, and the nearest images are the learned ones."""

import io

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from clvit.review import evidence, explanations
from tests.small_models import small_model

SIDE = 32


def picture(rng, colour):
    """Returns grey noise with a coloured square somewhere, and which pixels are the square's."""
    pixels, is_square = (
        rng.integers(110, 146, (SIDE, SIDE, 3), np.uint8),
        np.zeros((SIDE,) * 2, bool),
    )
    top, left = 8 * rng.integers(3, size=2)
    is_square[top : top + 16, left : left + 16] = True
    pixels[is_square] += np.uint8(100) * np.eye(3, dtype=np.uint8)[colour]
    return pixels, is_square


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for colour, name in enumerate(("red", "green", "blue")):
        (root / name).mkdir()
        for index in range(12):
            Image.fromarray(picture(rng, colour)[0]).save(root / name / f"{index}.png")
    (model := small_model(f"model.image_size={SIDE}")).learn(root)
    return model, root


def test_the_evidence_adds_up_and_masking_it_costs_more_than_chance(squares):
    predictor, rng = squares[0]._predictor, np.random.default_rng(1)
    backbone, weigh, drops, hits = predictor.backbone, evidence.Evidence(predictor), [], []

    def embed(pixels):
        return next(backbone.stream([pixels], lambda same: same))[1]

    def margin(embedding, label):
        logits = predictor.logits(np.asarray(embedding)[None])[0]
        return logits[label] - np.delete(logits, label).mean()

    for colour, name in 2 * [*enumerate(("red", "green", "blue"))]:
        (pixels, is_square), label = picture(rng, colour), predictor.classes.index(name)
        found, attention = weigh.of(pixels, embed(pixels), name)
        block = np.ones((SIDE // len(found),) * 2, bool)
        is_best = np.kron(found > np.quantile(found, 0.75), block)
        is_random = np.kron(rng.permuted(found > np.quantile(found, 0.75)), block)
        masked = (np.where(own[..., None], np.uint8(128), pixels) for own in (is_best, is_random))
        drops.append([margin(embed(pixels), label) - margin(embed(one), label) for one in masked])
        hits.append(is_square[is_best].mean())
        assert attention.sum() == pytest.approx(1, abs=1e-4)
    best, random = np.mean(drops, axis=0)
    assert np.mean(hits) > 0.5  # The square is a quarter of the picture.
    assert best > 2 * random > 0

    @jax.jit
    def without_detail(params):
        bound = backbone.model.using(params)
        tokens = bound.encode(pixels[None])
        flat = tokens.at[0, 1:].set(tokens[0, 1:].mean(axis=0, keepdims=True))
        return evidence.embedded(backbone.model, params, pixels[None], flat)

    flat = without_detail(backbone.params)
    assert found.sum() == pytest.approx(margin(embed(pixels), label) - margin(flat[0], label), 0.03)


def test_the_nearest_image_is_shown_only_while_it_is_the_same(squares):
    model, root = squares
    pixels = np.asarray(Image.open(root / "red/3.png"))
    (before,) = model.explain(pixels)
    assert before.label == "red" and [one["label"] for one in before.nearest] == ["red"] * 3
    assert before.nearest[0]["path"] == str(root / "red/3.png")
    assert before.nearest[0]["similarity"] == pytest.approx(1, abs=1e-4)
    (root / "blue/0.png").replace(root / "red/3.png")
    (after,) = model.explain(pixels)
    assert after.nearest == before.nearest

    def coloured(explanation, channel):
        shown = np.asarray(Image.open(io.BytesIO(explanation.png)).convert("RGB"), int)
        lower = shown[len(shown) // 2 :]
        return (lower[..., channel] - lower.mean(axis=-1) > 50).sum()

    assert coloured(after, 0) / coloured(before, 0) == pytest.approx(2 / 3, abs=0.05)
    assert not coloured(after, 2)


def test_another_programs_picture_stays(tmp_path):
    Figure((1, 1)).savefig(old := tmp_path / "a.attention.png")
    assert explanations.write(b"new", tmp_path / "a.jpg", tmp_path, set()) != old
