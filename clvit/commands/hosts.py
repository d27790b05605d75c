"""Joins the processes of a run on several hosts. A process that is alone waits for no other."""

import argparse
import importlib.util
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clvit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags for clusters that are not found on their own."""
    group = parser.add_argument_group("several hosts (Slurm and TPU pods need none of these)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0 to N-1")


def join(arguments: argparse.Namespace) -> None:
    """Connects to the other processes, if there are any. Call it before JAX touches a device."""
    if (settings := find(arguments, os.environ)) is None:
        return
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    jax.distributed.initialize(**settings)
    if jax.process_index():
        logging.getLogger("clvit").setLevel(logging.ERROR)


def find(arguments: argparse.Namespace, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the arguments for `jax.distributed.initialize`, or None for a lone process."""
    address, count, index = arguments.coordinator, arguments.num_processes, arguments.process_id
    if (address, count, index) != (None, None, None):
        if None in (address, count, index) or not 0 <= index < count or ":" not in address:
            raise UserError(
                "Several hosts need all of --coordinator=HOST:PORT, --num-processes=N and a "
                "--process-id from 0 to N-1."
            )
        explicit = {"coordinator_address": address, "num_processes": count, "process_id": index}
        if address.startswith(("localhost:", "127.")):
            explicit["coordinator_bind_address"] = address
        return explicit | {"cluster_detection_method": "deactivate"} if count > 1 else None
    # SLURM_NTASKS is the whole job's, and is set even for a process that srun did not start.
    if (tasks := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        return {
            "cluster_detection_method": "slurm",
            "num_processes": tasks,
            "local_device_ids": _slurm_gpus(environment, tasks),
        }
    return {} if _has_tpu(environment) else None


def _slurm_gpus(environment: Mapping[str, str], tasks: int) -> list[int] | None:
    """Shares a node's GPUs among its processes. Left to itself, JAX would give each just one."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",") if listed else [*Path("/dev").glob("nvidia[0-9]*")])
    on_node = max(1, tasks // int(environment["SLURM_STEP_NUM_NODES"]))
    if "SLURM_GPUS_PER_TASK" in environment or visible < on_node:  # Slurm has shared them already.
        return list(range(visible)) or None
    each = visible // on_node
    return [int(environment["SLURM_LOCALID"]) * each + gpu for gpu in range(each)]


def _has_tpu(environment: Mapping[str, str]) -> bool:
    """On a TPU VM, JAX asks the platform how many hosts there are, and one is a valid answer."""
    is_allowed = "tpu" in (environment.get("JAX_PLATFORMS") or "tpu")
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    return is_allowed and bool(chips) and importlib.util.find_spec("libtpu") is not None
