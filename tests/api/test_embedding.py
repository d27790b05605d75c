"""`embed` and `similar`, as commands and as methods."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

import clvit
from clvit.commands import main
from tests.small_models import small_model, write_digits


def run(*words):
    return main([*map(str, words)])


def test_embed_writes_what_the_model_predicts_from(model_dir, held_out, tmp_path, capsys):
    folder, out = shutil.copytree(held_out / "4", tmp_path / "4"), tmp_path / "new/vectors.npz"
    (folder / "105.png").write_bytes(b"broken")
    for _ in range(2):  # It replaces its own file.
        assert run("embed", model_dir, folder, f"--out={out}") == 0
    printed, err = capsys.readouterr()
    assert "each of 19 image(s)" in printed and "105.png" in err
    with np.load(out) as arrays:
        paths, embeddings = arrays["paths"].tolist(), arrays["embeddings"]
    found = (model := clvit.load(model_dir)).embed(folder)
    assert found.paths == paths and [*found.errors] == [str(folder / "105.png")]
    assert embeddings.dtype == np.float32 and np.array_equal(found, embeddings)
    expected = [one.probability for one in model.predict(paths)]
    np.testing.assert_allclose(model._predictor.probabilities(embeddings).max(1), expected)


def test_rows_match_a_list_with_a_broken_image(model_dir, held_out):
    model, path = clvit.load(model_dir), held_out / "0/100.png"
    found = model.embed([path, b"broken", Image.open(path)])
    first, broken, last = found.embeddings
    assert found.paths == [str(path), "images[1]", "images[2]"] and "images[1]" in repr(found)
    assert np.isnan(broken).all() and np.array_equal(first, last) and len(model.embed([])) == 0


def test_embed_replaces_no_other_file(model_dir, held_out, tmp_path, capsys):
    np.savez(arrays := tmp_path / "mine.npz", weights=np.ones(2))
    (notes := tmp_path / "notes.npz").write_text("mine")
    for out in (arrays, notes, Path(shutil.copy(held_out / "0/100.png", tmp_path))):
        before = out.read_bytes()
        assert run("embed", model_dir, held_out, f"--out={out}") == 2
        assert out.read_bytes() == before and "--out" in capsys.readouterr().err


def test_similar_agrees_with_a_search_of_the_embeddings(model_dir, held_out, capsys):
    model, queries = clvit.load(model_dir), [held_out / "0/100.png", held_out / "6/101.png"]
    learned = model.embed([model_dir.parent / "01", model_dir.parent / "46"])
    cosines = cosine_similarity(model.embed(queries), learned)
    found = model.similar(queries, top_k=3)
    assert [one.path for one in found] == [str(path) for path in queries for _ in range(3)]
    best = -np.sort(-cosines)[:, :3].ravel()
    np.testing.assert_allclose([one.similarity for one in found], best, atol=1e-5)
    for place, one in enumerate(found):
        own = cosines[place // 3, learned.paths.index(one.neighbour)]
        assert own == pytest.approx(one.similarity, abs=1e-5)
        assert one.label == Path(one.neighbour).parent.name
    assert run("similar", model_dir, *queries, "--top-k=3") == 0
    assert [*csv.reader(capsys.readouterr().out.splitlines())] == [
        ["path", "neighbour", "label", "similarity"],
        *([one.path, one.neighbour, one.label, f"{one.similarity:.4f}"] for one in found),
    ]


def test_similar_follows_edits(model_dir, tmp_path, capsys):
    model, (kept, gone) = clvit.load(model_dir), (model_dir.parent / f"01/0/{k}.png" for k in "12")
    model.rename("0", "=zero")
    model.remove("1")
    model.forget(gone)
    found = model.similar(kept, top_k=999)
    assert (found[0].neighbour, found[0].label) == (str(kept), "=zero") and len(found) == 89
    assert 0.9999 < found[0].similarity <= 1 and str(gone) not in {one.neighbour for one in found}
    model.save(tmp_path / "model")
    assert run("similar", tmp_path / "model", kept, "--top-k=1") == 0
    assert capsys.readouterr().out.endswith(",'=zero,1.0000\n")


def test_similar_says_what_a_model_lacks_and_the_advice_works(tmp_path, capsys, caplog):
    photos = write_digits(tmp_path / "photos", {"0": 3, "1": 3})
    paths = sorted(photos.rglob("*.png"))
    (model := small_model()).learn([*map(Image.open, paths)], [*"000111"])
    with pytest.raises(clvit.UserError, match="keeps no paths"):
        model.similar(paths[0])
    model.learn(paths[:3], [*"000"])
    assert len(model.similar(paths[0])) == 3 and "Only 3 of the model's 6" in caplog.text
    with pytest.raises(clvit.UserError, match="top_k=0"):
        model.similar(paths[0], top_k=0)

    (model := small_model("heads.keep_features=False")).learn(photos)
    model.save(folder := tmp_path / "model")
    model.export(tmp_path / "export")
    for given, cause in ((folder, "keeps no features"), (tmp_path / "export", "An export keeps")):
        assert run("similar", given, paths[0]) == 2
        out, err = capsys.readouterr()
        assert cause in err and not out
    assert run("learn", folder, photos, "--config.heads.keep_features=True") == 0
    assert len(clvit.load(folder).similar(paths[0])) == 5
