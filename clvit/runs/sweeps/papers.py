"""The two papers' experiments as named sweeps, with the figures that they publish.

A name that ends in ":cpu" or ":quick" is the same comparison on CIFAR-100, on that variant of the
config. Nothing is published for those, or for the controls, which are ours.
"""

from collections.abc import Mapping

from clvit.runs.sweeps.jobs import Row, Sweep

# HC2D publishes (average, last) accuracy, and ARCL (last accuracy, forgetting).
_HC2D_TABLE_1 = {
    "dytox": {10: (71.50, 57.76), 20: (68.86, 51.47), 50: (64.82, 45.61)},
    "dytox_hc2d": {10: (71.92, 60.38), 20: (69.59, 53.74), 50: (65.71, 48.11)},
}
_HC2D_JOINT = 76.12
_HC2D_TABLE_2 = {  # By the losses that are switched off.
    (): (56.92, 35.15),
    ("pos",): (55.64, 32.87),
    ("neg",): (55.67, 33.11),
    ("pos", "neg"): (54.97, 32.72),
    ("ind", "neg"): (55.72, 33.95),
}
_HC2D_BASE = (53.96, 33.42)

_ARCL_VARIANTS: dict[str, dict[str, str]] = {
    "seq_ft": {"method": "seq_ft"},
    "arcl": {},
    "raw-fixed": {"arcl.maps": "raw", "arcl.threshold": "fixed"},
    "raw": {"arcl.maps": "raw"},
    "naive": {"arcl.maps": "naive"},
    "fixed": {"arcl.threshold": "fixed"},
    "random": {"arcl.regions": "random"},
    "non_attention": {"arcl.regions": "non_attention"},
    "constant": {"arcl.regions": "constant"},
    "paper": {"arcl.reading": "paper"},
    "paper-constant": {"arcl.reading": "paper", "arcl.regions": "constant"},
}
_ARCL_WEIGHTS = {
    "in21k": {"model.weights": "timm/vit_base_patch16_224.augreg_in21k"},
    "dino": {"model.weights": "timm/vit_base_patch16_224.dino"},
    "ibot": {
        "model.weights": "./ibot",  # Bare weights, which state no normalisation.
        "model.mean": "0.485,0.456,0.406",
        "model.std": "0.229,0.224,0.225",
    },
    "dinov2_small": {},
    "dino_small": {"model.weights": "facebook/dino-vits16", "model.image_size": "96"},
}
_ARCL_PUBLISHED = {  # By data set, tasks and weights.
    ("imagenet_r", 10, "in21k"): {
        "seq_ft": (49.43, 44.31),
        "arcl": (81.17, 4.84),
        "raw-fixed": (77.63, 12.84),
        "raw": (80.33, 6.31),
        "naive": (80.43, 7.42),
        "fixed": (76.72, 13.86),
        "random": (73.27, 4.22),
        "non_attention": (69.55, 7.56),
    },
    ("domainnet", 10, "in21k"): {
        "seq_ft": (44.06, 59.43),
        "arcl": (83.94, 7.04),
        "raw-fixed": (76.28, 20.86),
        "raw": (82.17, 10.33),
        "naive": (82.28, 11.10),
        "fixed": (75.60, 21.61),
        "random": (79.52, 6.70),
        "non_attention": (76.08, 9.47),
    },
    ("cifar", 10, "in21k"): {"seq_ft": (52.85, 49.24), "arcl": (90.87, 3.92)},
    ("imagenet_r", 20, "in21k"): {"seq_ft": (39.63, 53.98), "arcl": (79.40, 6.59)},
    ("imagenet_r", 50, "in21k"): {"seq_ft": (22.57, 70.01), "arcl": (76.45, 8.20)},
    ("domainnet", 50, "in21k"): {"seq_ft": (9.89, 90.34), "arcl": (74.32, 15.95)},
    ("imagenet_r", 100, "in21k"): {"seq_ft": (10.65, 76.04), "arcl": (70.72, 12.90)},
    ("domainnet", 100, "in21k"): {"seq_ft": (8.87, 88.65), "arcl": (62.35, 25.63)},
    ("imagenet_r", 10, "dino"): {"seq_ft": (39.93, 49.27), "arcl": (72.37, 4.91)},
    ("domainnet", 10, "dino"): {"seq_ft": (35.67, 67.98), "arcl": (79.39, 7.90)},
    ("imagenet_r", 10, "ibot"): {"seq_ft": (44.48, 47.96), "arcl": (76.48, 7.68)},
    ("domainnet", 10, "ibot"): {"seq_ft": (37.85, 66.06), "arcl": (80.88, 9.85)},
}
_Protocol = tuple[str, int, str]


def _hc2d_sweeps(variant: str) -> dict[str, Sweep]:
    def row(name: str, overrides: Mapping[str, str], published: Mapping[str, float]) -> Row:
        return Row(name, f"hc2d_cifar{variant}", overrides, {} if variant else published)

    def figures(pair: tuple[float, float]) -> dict[str, float]:
        return {"average_accuracy": pair[0], "last_accuracy": pair[1]}

    table1 = [
        row(f"{method}-{tasks}", {"method": method, "data.num_tasks": str(tasks)}, figures(pair))
        for method, by_tasks in _HC2D_TABLE_1.items()
        for tasks, pair in by_tasks.items()
    ]
    table1.append(row("joint", {"method": "joint"}, {"last_accuracy": _HC2D_JOINT}))
    unbalanced = {"balance.epochs": "0"}  # The paper's Base has no balanced fine-tuning.
    table2 = [row("base", {"method": "replay"} | unbalanced, figures(_HC2D_BASE))]
    for off, pair in _HC2D_TABLE_2.items():
        overrides = {"method": "hc2d"} | unbalanced | {f"hc2d.lambda_{loss}": "0" for loss in off}
        table2.append(row("-no_".join(["base_hc2d", *off]), overrides, figures(pair)))
    figure2 = [
        row(f"{method}-no_kl", {"method": method, "dytox.distillation": "false"}, {})
        for method in _HC2D_TABLE_1
    ]
    no_terms = {f"hc2d.lambda_{loss}": "0" for loss in ("ind", "pos", "neg")}
    named = {own.name: own for own in [*table1, *table2]}
    control = []
    for plain, name in (("base", "base_hc2d"), ("dytox-10", "dytox_hc2d-10")):
        extra_steps = row(f"{plain}-extra_steps", {**named[name].overrides, **no_terms}, {})
        control += [named[plain], extra_steps, named[name]]
    experiments = {
        "control": ("Base and DyTox with HC2D, and with its extra steps alone", control),
        "table1": ("DyTox with and without HC2D, in 10, 20 and 50 tasks", table1),
        "table2": ("Base, and HC2D on it with losses switched off", table2),
        "figure2": ("DyTox without logit distillation, with and without HC2D", figure2),
    }
    return {
        f"hc2d_{name}{variant}": Sweep(title, rows, (0, 1, 2))
        for name, (title, rows) in experiments.items()
    }


def _arcl_row(protocol: _Protocol, name: str, variant: str) -> Row:
    data, tasks, weights = protocol
    overrides = _ARCL_VARIANTS[name] | _ARCL_WEIGHTS[weights] | {"data.num_tasks": str(tasks)}
    if data != "cifar":  # The authors' lists, under the names that they give them.
        overrides |= {"data.train_list": f"{data}_train.txt", "data.test_list": f"{data}_val.txt"}
    pair = () if variant else _ARCL_PUBLISHED[protocol].get(name, ())
    published = dict(zip(("last_accuracy", "forgetting"), pair, strict=False))
    return Row(f"{data}-{tasks}-{weights}-{name}", f"arcl_{data}{variant}", overrides, published)


def _arcl_sweeps(variant: str) -> dict[str, Sweep]:
    def both(tasks: int, weights: str = "in21k") -> list[_Protocol]:
        return [(data, tasks, weights) for data in ("imagenet_r", "domainnet")]

    if variant:
        # The longest has two classes a task, since one trains nothing.
        usual, *longer = (5, 10, 20) if variant == ":quick" else (10, 25, 50)
        main = ablations = [("cifar", usual, "dinov2_small")]
        weights = [("cifar", usual, "dino_small")]
        long = [("cifar", tasks, "dinov2_small") for tasks in longer]
    else:
        main = [*both(10), ("imagenet_r", 20, "in21k"), ("cifar", 10, "in21k")]
        ablations = both(10)
        weights, long = [*both(10, "dino"), *both(10, "ibot")], [*both(50), *both(100)]
    methods = ["seq_ft", "arcl"]
    experiments = {
        "control": (
            "ARCL's masks and constant ones of the same mean, for the paper and its code",
            ablations,
            ["seq_ft", "arcl", "constant", "paper", "paper-constant"],
        ),
        "table1": ("ARCL and Seq-FT", main, methods),
        "table2": (
            "Maps and thresholds",
            ablations,
            [*methods, "raw-fixed", "raw", "naive", "fixed"],
        ),
        "table3": ("Masked regions", ablations, ["arcl", "random", "non_attention"]),
        "table4": ("Self-supervised weights", weights, methods),
        "table5": ("Long sequences", long, methods),
    }
    return {
        f"arcl_{table}{variant}": Sweep(
            title,
            [_arcl_row(protocol, name, variant) for protocol in protocols for name in names],
            (2025, 2026, 2027),
        )
        for table, (title, protocols, names) in experiments.items()
    }


SWEEPS = {
    name: sweep
    for variant in ("", ":cpu", ":quick")
    for name, sweep in (_hc2d_sweeps(variant) | _arcl_sweeps(variant)).items()
}
