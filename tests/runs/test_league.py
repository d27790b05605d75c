import csv

import numpy as np
import pytest
from ml_collections import ConfigDict
from scipy import stats

from clvit.config import loading
from clvit.runs.reports import costs, league, page, runs
from clvit.runs.sweeps.league import LEAGUE_METHODS, ON_FEATURES, SWEEPS
from clvit.storage import files
from tests.helpers import ROOT
from tests.runs.test_report import write_run


def write_row(folder, sweep, name, last, seed=0, **replaced):
    (row,) = (row for row in SWEEPS[sweep].rows if row.name == name)
    overrides = (f"{key}={value}" for key, value in {**row.overrides, "seed": seed}.items())
    replaced |= {"stored_bytes": 2e6, "training_flops": 0, "train_counts": [25_000] * 2}
    write_run(folder / f"{name}{seed}", *overrides, last=(last, 0), spec=row.config, **replaced)


def protocols(folder):
    return runs.group(runs.find([folder]))


def test_the_table_ranks_plain_names_beside_what_was_published(tmp_path):
    write_row(tmp_path, "league:quick", "ranpac_frozen", 20)
    for seed, last in enumerate([30, 34, 41]):
        write_row(tmp_path, "league:quick", "ranpac", last, seed)
    write_row(tmp_path, "league:quick", "first_task", 25)
    write_row(tmp_path, "league:quick", "replay", 50, data_sha256="1")
    rows = league.table(league.divisions(protocols(tmp_path))).rows
    assert {row["Method"]: (str(row["Last"]), str(row["Published last"])) for row in rows} == {
        "RanPAC": ("35.0", "92.2"),
        "First task, then frozen": ("25.0", "None"),
        "RanPAC, not adapted": ("20.0", "89"),
        "Replay": ("50.0", "None"),
    }
    assert [row["Last"].value for row in rows if row["Protocol"] == "1"] == [35, 25, 20]
    low, high = stats.ttest_1samp([30, 34, 41], 0).confidence_interval()
    assert rows[0]["± seeds"].value == pytest.approx((high - low) / 2)
    assert rows[2]["± images"].value == pytest.approx(1.96 * 4) and not rows[2]["± seeds"]


@pytest.mark.parametrize(("source", "images"), [("flowers", 25_000), ("cifar100", 40)])
def test_other_or_fewer_images_get_no_published_figure(tmp_path, source, images):
    write_run(tmp_path / "run", f"data.source={source}", spec="icarl", train_counts=[images] * 2)
    table = league.table(league.divisions(protocols(tmp_path)))
    assert table.rows[0]["Method"] == "iCaRL" and "Published last" not in table.columns
    assert "Published" not in table.caption


def test_a_report_has_the_league_with_its_probe_and_its_search(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_drawings", lambda *arguments: [])
    for value, last in (("1", 10), ("3", 30), ("9", 20)):
        write_row(tmp_path, "league_frozen_search", f"fecam-{value}", last)
    write_row(tmp_path, "league_frozen", "simplecil", 10)
    write_row(tmp_path, "league_frozen", "probe", 15, tasks=[["a", "b", "c", "d"]])
    page.write_report(runs.find([tmp_path]), out := tmp_path / "report")
    ranks, (search,) = (
        [*csv.DictReader((out / f"tables/{name}.csv").read_text().splitlines())]
        for name in ("league", "search")
    )
    assert [row["Method"] for row in ranks] == ["Joint linear probe", "SimpleCIL"]
    assert (search["Last accuracy"], float(search["Best"])) == ("10.0, 30.0, 20.0", 3)
    assert "SimpleCIL &" in (out / "tables/league.tex").read_text()
    assert (out / "figures/league.pdf").exists()
    assert "FeCAM (fecam.shrinkage=9)" in (out / "index.html").read_text()


def test_names_in_the_figure_keep_their_order_and_their_distance():
    heights = costs._apart(np.array([1, 50, 50, 50.1, 119, 120]), 0, 120)
    np.testing.assert_allclose(heights, [1, 40, 50, 60, 110, 120], atol=0.1)


def test_every_rival_is_in_the_league():
    rivals = {name for name in loading._shipped() if loading.is_rival(name)}
    assert rivals and rivals <= {method.config for method in LEAGUE_METHODS.values()}


@pytest.mark.parametrize("name", ["league", "league:cpu", "league:quick", "league_frozen"])
def test_a_search_sees_no_test_image_or_seed_and_the_league_takes_one_of_its_values(name):
    stem, colon, variant = name.partition(":")
    league, search = SWEEPS[name], SWEEPS[f"{stem}_search{colon}{variant}"]
    assert not {*league.seeds} & {*search.seeds}
    assert {row.overrides["data.split"] for row in search.rows} == {"validation"}
    for row in league.rows:
        if own := (LEAGUE_METHODS | ON_FEATURES)[row.name].search:
            trials = [one for one in search.rows if one.name.startswith(f"{row.name}-")]
            tried = {float(one.overrides[own.key]) for one in trials}
            taken = loading.load(row.config, row.overrides).config[own.key]
            assert len(tried) == 3 and taken in tried, row.name


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("league:quick", "league_search_quick"),
        ("league_frozen", "league_frozen_search"),
        ("league_vit_b", "league_vit_b_search"),
    ],
)
def test_a_sweep_and_its_kept_results_take_the_value_that_won_the_search(name, folder):
    results, rows = ROOT / "results", {row.name: row for row in SWEEPS[name].rows}
    searched = {path.name.partition("-")[0] for path in (results / folder).iterdir()}
    assert searched
    for method in searched:
        row, key = rows[method], (LEAGUE_METHODS | ON_FEATURES)[method].search.key
        trials = [*map(files.read_json, (results / folder).glob(f"{method}-*.json"))]
        best = max(trials, key=lambda run: (run["last_accuracy"], run["average_accuracy"]))
        kept = files.read_json(results / name.replace(":", "_") / f"{method}-seed0.json")
        taken = loading.load(row.config, row.overrides).config[key]
        reported, won = (ConfigDict(run["config"])[key] for run in (kept, best))
        assert len(trials) == 3 and taken == reported == won, method
