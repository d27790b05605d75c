"""Every config key, with the value of HC2D's CIFAR-100 recipe. `docs/config.md` describes them."""

from ml_collections import ConfigDict, config_dict


def default_config() -> ConfigDict:
    """Returns a config whose values may be changed, but to which no key can be added by a typo."""
    config = ConfigDict(
        {
            "seed": 0,
            "method": "hc2d",
            "learner": config_dict.placeholder(object),
            "head": "concatenated",
            "precision": "auto",
            "batch_size": 256,
            "checkpoint_seconds": 300.0,
            "data": {
                "source": "cifar100",
                "num_tasks": 10,
                "first_task_size": 0,
                "task_sizes": (),
                "class_order": (),
                "train_per_class": 0,
                "test_per_class": 0,
                "split": "test",
                "validation_fraction": 0.1,
                "cache_mb": 2048.0,
                "token_cache_mb": 2048.0,
                "workers": 0,
            },
            "augment": {
                "crop": "padded",
                "padding": 4,
                "flip": True,
                "policy": "randaugment",
                "magnitude": 9.0,
                "eval_crop": 1.0,
            },
            "model": {
                "image_size": 32,
                "patch_size": 4,
                "width": 384,
                "heads": 12,
                "depth": 5,
                "mlp_ratio": 4,
                "drop_path": 0.1,
                "stem": "linear",
                "mean": (0.5071, 0.4867, 0.4408),
                "std": (0.2675, 0.2565, 0.2761),
            },
            "train": {
                "epochs": 500,
                "first_task_factor": 1.0,
                "learning_rate": 2.5e-4,
                "schedule": "dytox",
                "warmup_epochs": 5.0,
                "weight_decay": 1e-6,
                "label_smoothing": 0.1,
                "repeats": 3,
            },
            "memory": {"size": 2000, "shards": 1},
            "balance": {"epochs": 20, "learning_rate": 2.5e-5, "schedule": "constant", "views": 0},
            "hc2d": {
                "placement": "after",
                "lambda_ind": 1.0,
                "lambda_pos": 1.0,
                "lambda_neg": 1.0,
                "alpha": 1e-3,
                "beta": 1e-2,
                "gamma": 0.1,
                "core_mass": 0.8,
                "anchor_mass": 0.8,
                "anchor": "per_head",
                "views": 0,
                "separate": {"epochs": 20, "learning_rate": 5e-5, "schedule": "cosine"},
                "consolidate": {"epochs": 20, "learning_rate": 5e-5, "schedule": "cosine"},
            },
        }
    )
    return config.lock()
