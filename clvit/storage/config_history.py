"""The value that each config key had, in effect, before it existed.

A stored config that lacks a key gets its value from here, and never from today's defaults, which
are therefore free to change. A new key gets a row here, and no row ever changes.
"""

from typing import Any

UNRECORDED_AT_TOP: dict[str, Any] = {"display_name": "", "file_sha256": "", "logger": None}
UNRECORDED: dict[str, dict[str, Any]] = {
    "anacp": {"ridge": 100.0, "units": 5000},
    "augment": {"brightness": 0.0, "least_area": 0.08, "on_device": False},
    "average": {"by_images": False},
    "balance": {"order": "shuffled"},
    "bic": {"held_out": 0.1, "temperature": 2.0, "weight": 1.0},
    "coda_prompt": {"components": 10, "layers": [0, 1, 2, 3, 4], "length": 4},
    "data": {
        "cache_joined": False,
        "device_memory_fraction": 0.25,
        "domain_order": [],
        "encoding": "",
        "feature_cache_mb": 0.0,
        "images": "",
        "increment": "classes",
        "label_column": "",
        "layout": "auto",
        "path_column": "",
        "shots": 0,
    },
    "der": {"weight": 1.0},
    "derpp": {"alpha": 0.1, "beta": 0.5},
    "dualprompt": {
        "key_weight": 1.0,
        "shared_layers": [0, 1],
        "shared_length": 5,
        "signed": True,
        "spread": 1.0,
        "task_layers": [2, 3, 4],
        "task_length": 5,
    },
    "e2_lora": {"distillation": 0.25},
    "ewc": {"cap": 0.0001, "weight": 1000.0},
    "fecam": {"off_diagonal": 0.0, "shrinkage": 1.0},
    "hc2d": {"base_loss": "classification", "lambda_unit": "absolute"},
    "heads": {
        "align_epochs": 5,
        "align_norm": 0.1,
        "carry_ridge": 0.3,
        "embed_again": False,
        "keep_features": False,
        "refine_group": 0,
    },
    "icarl": {"temperature": 2.0, "weight": 1.0},
    "inflora": {"energy": 0.95, "rank": 10},
    "l2p": {
        "features": "prompts",
        "key_weight": 1.0,
        "length": 10,
        "picks": 4,
        "signed": True,
        "size": 10,
        "spread": 1.0,
    },
    "lwf": {"temperature": 2.0, "weight": 3.0},
    "measure": {
        "drift": True,
        "flops": False,
        "pictures": True,
        "profile_steps": 0,
        "refit": False,
    },
    "memory": {"per_class": 0},
    "model": {"candidates": [], "embedding": "class"},
    "pixels": {"auto_crop": False, "background": "white", "colour_profiles": False, "range": ""},
    "ranpac": {"ridge": 0.0, "units": 10000},
    "sd_lora": {"rank": 10},
    "slca": {"reset_norm": True},
    "train": {"clip_norm": 0.0, "freeze_after": 0, "lone_class": False, "on_trial": False},
    "wa": {"temperature": 2.0, "weight": 1.0},
    "wide": {"units": 10000},
}
