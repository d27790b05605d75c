"""Joins the processes of a run on several hosts. A process that is alone waits for no other."""

import argparse
import importlib.util
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clvit.commands import accelerators, process
from clvit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags for clusters that are not found on their own."""
    group = parser.add_argument_group("several hosts (Slurm and TPU pods need none of these)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N", help="how many hosts take part")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0 to N-1")


def join(arguments: argparse.Namespace) -> None:
    """Connects to the other processes, if there are any. Call it before JAX touches a device."""
    if (settings := find(arguments, os.environ)) is None:
        return
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    jax.distributed.initialize(**settings)
    # Only process 0 writes compiled programs, and JAX needs all to read the same ones. Our
    # folder may be each host's own.
    folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    is_ours = folder == str(process.compiled_programs())
    if is_ours and jax.process_count() > 1:
        jax.config.update("jax_enable_compilation_cache", False)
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
    return {} if _has_tpu(environment) and not _is_one_tpu_host(environment) else None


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
    is_allowed = "tpu" in (environment.get("JAX_PLATFORMS") or "tpu")
    return is_allowed and accelerators.has_tpu() and importlib.util.find_spec("libtpu") is not None


def _is_one_tpu_host(environment: Mapping[str, str]) -> bool:
    """Reads the variables as JAX does, which would wait 300 s for Kaggle's host, called "local".

    Where none is set, as on a plain TPU VM, JAX asks the platform, and one host is a valid answer.
    """
    if int(environment.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return False
    hosts = environment.get("TPU_PROCESS_ADDRESSES", environment.get("TPU_WORKER_HOSTNAMES"))
    if hosts is not None:
        return "," not in hosts
    return "TPU_SKIP_MDS_QUERY" in environment or environment.get("TPU_PROCESS_BOUNDS") == "1,1,1"
