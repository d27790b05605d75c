"""The training steps that are benchmarked, and the inputs and outputs of both implementations."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Flat = dict[str, np.ndarray]  # By our parameters' paths.


@dataclasses.dataclass(frozen=True)
class Case:
    """One phase of a config's last task, against a baseline.

    Attributes:
        config: A shipped config's name.
        overrides: Changes to it.
        phase: The phase's name.
        cpu_batch: The batch size on a CPU. An accelerator takes the config's, which is the paper's.
        baseline: A class under `benchmarks.baselines`.
        batches: If not 0, our side runs the whole phase, with this many in an epoch.
        compiles: Whether the baseline is timed under `torch.compile` too.
    """

    config: str
    overrides: Mapping[str, str]
    phase: str
    cpu_batch: int
    baseline: str
    batches: int = 0
    compiles: bool = False


# The baseline computes the paper's loss with plain weights.
_PHASES = {"method": "hc2d", "hc2d.placement": "only", "hc2d.base_loss": "classification"}
_PHASES |= {"hc2d.lambda_unit": "absolute", "hc2d.lambda_pos": "3", "hc2d.lambda_neg": "4"}
CASES = {
    "arcl_step": Case("arcl_cifar", {}, "train", 8, "arcl.Step", compiles=True),
    "dytox_step_10": Case(
        "hc2d_cifar", {"method": "dytox"}, "train", 32, "dytox.Step", compiles=True
    ),
    "dytox_step_50": Case(
        "hc2d_cifar",
        {"method": "dytox", "data.num_tasks": "50"},
        "train",
        32,
        "dytox.Step",
        compiles=True,
    ),
    "dytox_step_joint": Case("hc2d_cifar", {"method": "dytox"}, "train", 32, "dytox.JointStep"),
    "hc2d_phase_streamed": Case("hc2d_cifar", _PHASES, "consolidate", 32, "hc2d.Step"),
    "hc2d_phase_cached": Case(
        "hc2d_cifar", _PHASES | {"hc2d.views": "1"}, "consolidate", 32, "hc2d.Step", batches=16
    ),
}
SEQ_FT = dataclasses.replace(CASES["arcl_step"], overrides={"method": "seq_ft"})


class Inputs(NamedTuple):
    """All that a step depends on, as NumPy arrays and plain values."""

    config: dict[str, Any]  # By dotted key.
    spec: dict[str, Any]
    trained: Flat
    frozen: Flat
    context: Flat  # Teachers, masks and the task's place.
    batch: Flat  # Normalised images, labels, and the noise that decides drop-path.
    learning_rate: float
    is_gpu: bool
    is_compiled: bool = False


class FirstStep(NamedTuple):
    """What the first step computed."""

    loss: float
    gradients: Flat
    updates: Flat  # They carry ARCL's ratio, and so its masked gradient.
