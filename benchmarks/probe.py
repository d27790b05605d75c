"""Fits scikit-learn's logistic regression to `league_frozen`'s features: python -m benchmarks.probe

It learns all classes at once, and also reads the joined embedding, which the sweep's probe cannot.
Give it the sweep's --config.KEY=VALUE flags, and it finds the features in the cache.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.heads import Images
from clvit.commands import options
from clvit.config import loading
from clvit.runs.plan import make_plan
from clvit.runs.sweeps.jobs import Row
from clvit.runs.sweeps.league import SWEEPS

_ROWS = {"cosine_class": "class token", "cosine": "joined"}
_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03)


def embedded(row: Row, overrides: dict[str, str]) -> list[Images]:
    """Returns the images that the row learns, and those that it is scored on."""
    plan = make_plan(loading.load(row.config, {**row.overrides, **overrides}).config)
    evaluator, params = plan.setup.evaluator, plan.initial_params()
    return [
        Images(evaluator.collect(evaluator.embed, (params,), part), part.labels)
        for part in (plan.dataset.train, plan.dataset.test)
    ]


def accuracy(inverse_penalty: float, train: Images, test: Images) -> float:
    """Returns it in percent, on features that are standardised."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=inverse_penalty, max_iter=1000))
    return round(100 * probe.fit(*train).score(*test), 2)


def figures(row: Row, overrides: dict[str, str]) -> dict[str, Any]:
    """Chooses the penalty on the validation split, and scores that one on the test split."""
    held_out = embedded(row, overrides | {"data.split": "validation"})
    validation = {value: accuracy(value, *held_out) for value in _INVERSE_PENALTIES}
    best = max(validation, key=validation.__getitem__)
    return {"validation": validation, "C": best, "test": accuracy(best, *embedded(row, overrides))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    parser.set_defaults(overrides={})
    given = options.parse(parser, sys.argv[1:])
    rows = {row.name: row for row in SWEEPS["league_frozen"].rows}
    table = {title: figures(rows[name], given.overrides) for name, title in _ROWS.items()}
    print(json.dumps(table, indent=2))
    if given.out:
        given.out.write_text(json.dumps(table, separators=(",", ":")) + "\n")
