"""Reports on synthetic results."""

import base64
import csv
import io
import re

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from clvit.config.loading import as_json
from clvit.errors import UserError
from clvit.runs import results
from clvit.runs.reports import formats, page, published, runs, tables
from clvit.runs.reports.formats import Number, Table
from clvit.storage import files
from tests.helpers import TINY, tiny_config

NAMES = ["<b>", "=1+1", "a_b & 5%", r"$\frac$"]


def write_run(workdir, *overrides, last=(30, 20), spec=TINY, **replaced):
    workdir.mkdir(parents=True)
    (workdir / "clvit.txt").touch()
    content = {
        **results.accuracies([[45], list(last)], [50, 50]),
        "config": as_json(tiny_config(*overrides, spec=spec)),
        "tasks": [NAMES[:2], NAMES[2:]],
        "train_counts": [9, 9],
        "test_counts": [50, 50],
        "task_confusion": [[40, 10], [5, 45]],
        "attention_drift": [0, 3],
        "other_heads": {},
        "average_top5_accuracy": 100,
        "last_top5_accuracy": 100,
        **dict.fromkeys(["head", "split", "devices", "precision", "code_sha256"], "x"),
        **dict.fromkeys(["data_sha256", "weights_sha256"], "0"),
        **dict.fromkeys(["parameters", "stored_images", "seconds"], 60),
    }
    files.write_json(workdir / "results.json", content | replaced)
    return workdir


def table(folder, name):
    (protocol,) = runs.group(runs.find([folder]))
    return next(made for made in tables.tables(protocol, None) if made.name == name)


def test_means_and_differences_paired_by_seed(tmp_path):
    base, ours = [50, 60, 70], [52, 61, 74, 90]
    for method, scores in (("hc2d", ours), ("replay", base)):
        for seed, score in enumerate(scores):
            workdir = tmp_path / f"{method}{9 - seed}"
            write_run(workdir, f"method={method}", f"seed={seed}", last=(score - 40, 40))
    first = table(tmp_path, "scores").rows[0]
    assert (first["Method"], str(first["Last"]), str(first["Seeds"])) == (
        "replay",
        "60.0 ± 10.0",
        "3",
    )
    assert str(first["Backward transfer"]) == "-50.0 ± 20.0"
    assert str(first["Attention drift"]) == "3.0 ± 0.0"
    (row,) = table(tmp_path, "differences").rows
    assert (row["Method"], row["Against"], row["Pairs"].value) == ("hc2d", "replay", 3)
    expected = stats.ttest_rel(ours[:3], base).confidence_interval()
    found = [row[column].value for column in ("Last", "Last, from", "Last, to")]
    assert found == pytest.approx([7 / 3, *expected])


def test_diagnosed_runs_get_their_tables(tmp_path):
    write_run(tmp_path / "plain", "method=replay")
    for seed, (masses, norm) in enumerate([([0.2, 0.4], 1), ([0.5, 0.5], 3)]):
        norms = {"classification_grad_norm": 5, "introspection_grad_norm": norm}
        write_run(
            tmp_path / f"seed{seed}",
            f"seed={seed}",
            diagnosis={"start_core_mass": [0.8, 0.8], "hippocampal_core_mass": masses},
            phase_means={"separate": norms},
        )
    assert table(tmp_path, "gradients").lines() == [
        ["Method", "Phase I, classification", "Phase I, introspection"],
        ["hc2d", "5 ± 0", "2 ± 1.41"],
    ]
    assert table(tmp_path, "phases").lines()[1:3] == [
        ["hc2d", "Before the phases", "0.800 ± 0.000"],
        ["hc2d", "After Phase I", "0.400 ± 0.141"],
    ]


def test_what_is_never_averaged(tmp_path, caplog):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b-moved", "seed=1", "data.source=/elsewhere", "data.workers=3")
    write_run(tmp_path / "c-repeat")
    write_run(tmp_path / "d-longer", "seed=2", "train.epochs=9")
    write_run(tmp_path / "e-images", "seed=3", data_sha256="1")
    write_run(tmp_path / "f-wider", "seed=4", "model.width=32")
    write_run(tmp_path / "g-tasks", "seed=5", "data.task_sizes=3,3")
    groups = [
        [[run.path.parent.name[0] for run in variant.runs] for variant in protocol.variants]
        for protocol in runs.group(runs.find([tmp_path]))
    ]
    assert groups == [[["a", "b"], ["d"]], [["e"]], [["f"]], [["g"]]]
    assert "c-repeat, which repeats" in caplog.text


@pytest.mark.parametrize(
    ("spec", "overrides", "train_count", "last"),
    [
        ("hc2d_cifar", ["seed=1", "data.num_tasks=20", "hc2d.lambda_pos=3"], 50_000, 53.74),
        ("hc2d_cifar", ["method=hc2d", "balance.epochs=0", "hc2d.lambda_pos=0"], 50_000, 32.87),
        ("hc2d_cifar", ["train.epochs=50"], 50_000, None),
        ("hc2d_cifar", [], 10_000, None),
        ("hc2d_cifar:cpu", [], 50_000, None),
        ("arcl_cifar", ["model.weights=google/vit-base-patch16-224-in21k"], 50_000, None),
        ("arcl_cifar", [], 50_000, 90.87),
    ],
)
def test_published_figures_need_the_papers_protocol(tmp_path, spec, overrides, train_count, last):
    sizes = {"tasks": [["x"] * 100], "train_counts": [train_count], "test_counts": [10_000]}
    (run,) = runs.find([write_run(tmp_path / "run", *overrides, spec=spec, **sizes)])
    assert published.figures_for(run).get("last_accuracy") == last
    labels = [row["Method"] for row in table(tmp_path, "scores").rows]
    assert labels[1:] == ([f"{labels[0]} (published)"] if last else [])


def test_text_stays_text_in_tables():
    made = Table("t", "", [{"Name": name, "Gain": Number(-1.25, 0.5)} for name in NAMES])
    assert list(csv.reader(io.StringIO(formats.as_csv(made))))[:3] == [
        ["Name", "Gain", "Gain deviation"],
        ["<b>", "-1.25", "0.5"],
        ["'=1+1", "-1.25", "0.5"],
    ]
    assert formats.as_latex(made).splitlines()[4:8] == [
        rf"{name} & -1.2 $\pm$ 0.5 \\"
        for name in (
            r"\textless{}b\textgreater{}",
            "=1+1",
            r"a\_b \& 5\%",
            r"\$\textbackslash{}frac\$",
        )
    ]
    assert formats.as_markdown(made).splitlines()[2] == r"| \<b\> | -1.2 ± 0.5 |"


@pytest.mark.slow
def test_the_page_stands_alone_and_text_stays_text(tmp_path):
    for seed, name in enumerate(NAMES[:2]):
        workdir = write_run(tmp_path / "runs" / name, f"seed={seed}", data_sha256="0")
    write_run(tmp_path / "runs" / NAMES[2], "method=replay")
    np.savez(
        workdir.with_name("<b>") / "attention.npz",
        masks=np.full((2, 5), 0.5),
        **{
            "drift/images": np.zeros((4, 8, 8, 3), np.uint8),
            "drift/labels": np.arange(4),
            "drift/by_task": np.ones((2, 4, 4)),
        },
    )
    html = page.write_report(runs.find([tmp_path / "runs"]), tmp_path / "out").read_text()
    assert "<b>" not in html and "&lt;b&gt;" in html and "a_b &amp; 5%" in html
    assert "differs from the code that wrote this page" in html
    sources = re.findall(r'(?:src|href)="([^"]*)"', html)
    for source in sources:
        Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/png;base64,"))))
    stems = ["accuracy", "attention-2", "confusion", "drift", "masks-2", "matrices-1"]
    assert sorted(path.name for path in (tmp_path / "out/figures").iterdir()) == [
        f"{stem}.{suffix}" for stem in stems for suffix in ("pdf", "png")
    ]
    assert len(sources) == len(stems) and len(list((tmp_path / "out/tables").iterdir())) == 9


def test_another_methods_keys_do_not_tell_runs_apart(tmp_path):
    for seed, method in enumerate(["replay", "replay", "hc2d", "hc2d"]):
        changes = f"method={method}", f"seed={seed}", f"hc2d.lambda_pos={7 + seed}"
        write_run(tmp_path / str(seed), *changes)
    assert [row["Method"] for row in table(tmp_path, "scores").rows] == [
        "replay",
        "hc2d, lambda_pos=9",
        "hc2d, lambda_pos=10",
    ]


def test_the_recommended_recipe_goes_by_its_name(tmp_path):
    for number, changes in enumerate([(), ("heads.carry=false",), ("method=arcl",)]):
        write_run(tmp_path / str(number), *changes, spec="recommended:cpu")
    write_run(tmp_path / "released", spec="arcl_cifar:cpu")
    labels = [row["Method"] for row in table(tmp_path, "scores").rows]
    assert labels[:3] == [
        "recommended",
        "recommended, heads.carry=False",
        "recommended, method=arcl",
    ]
    assert labels[3].startswith("arcl")


def test_results_files_serve_without_their_workdirs(tmp_path):
    (tmp_path / "kept").mkdir()
    (write_run(tmp_path / "run") / "results.json").rename(tmp_path / "kept" / "first.json")
    (tmp_path / "kept" / "other.json").write_text("[]")
    assert len(table(tmp_path / "kept", "runs").rows) == 1
    with pytest.raises(UserError, match="no finished run"):
        runs.find([tmp_path / "run"])
    with pytest.raises(UserError, match="Did you mean hc2d"):
        page.write_report(runs.find([tmp_path]), tmp_path / "out", baseline="hc2")
