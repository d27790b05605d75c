"""What a config of format 2, or of format 1, means in the keys of today."""

from collections.abc import Mapping, Sequence
from typing import Any

# Format 1 had no such keys, and ran with these values. Their defaults have since changed.
_UNRECORDED = {"base_loss": "classification", "lambda_unit": "absolute"}


def config(stored: Mapping[str, Any], normalisation: Mapping[str, Sequence[float]]) -> dict:
    """Returns the config in the current format.

    Args:
        stored: As it was saved.
        normalisation: The "mean" and "std" that it is to have. The stored ones gave way to a
            checkpoint's, and today they would win.
    """
    return {
        **stored,
        "model": {**stored["model"], **normalisation},
        # The key only moved the enlargement to the devices. The host drew the same augmentation.
        "augment": {**stored["augment"], "on_device": False},
        "hc2d": {**_UNRECORDED, **stored["hc2d"]},
    }


def model(about: Mapping[str, Any]) -> dict:
    """Returns what a record says of its model, with the config in the current format."""
    stored, network = about["config"], about["network"]
    asked = {key: stored["model"][key] for key in ("mean", "std")}
    was_used = all([*network[key]] == [*values] for key, values in asked.items())
    return {**about, "config": config(stored, asked if was_used else {"mean": [], "std": []})}
