"""Compiles programs for an NVIDIA card that the machine need not have."""

import dataclasses
import importlib.metadata
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jaxtyping import PyTree

from clvit.errors import UserError
from clvit.training import devices, flops

_NEEDED = ("jax-cuda13-plugin", "jax-cuda13-pjrt", "nvidia-cuda-nvcc")
# Instructions that launch work on the device. A library call counts as one.
_KERNEL = re.compile(r" (?:fusion|custom-call|copy|sort|all-reduce|all-reduce-start)\(")
_RUNS_ANOTHER = re.compile(r" (?:while|conditional|call|async-start)\(")


class Card(NamedTuple):
    """A GPU's XLA `GpuTargetConfigProto`, and the speeds that time estimates assume for it."""

    memory_bytes: int
    description: str
    flops_per_second: float
    seconds_per_kernel: float


CARDS = {
    "h100": Card(
        85 * 10**9,
        """
        gpu_device_info {
          core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
          device_memory_size: 85000000000  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
          shared_memory_per_core: 233472
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          cuda_compute_capability { major: 9 }
        }
        platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
        dnn_version_info { major: 9 minor: 12 }  runtime_version { major: 13 }
        """,
        flops_per_second=250e12,  # A quarter of its peak in bfloat16.
        seconds_per_kernel=2e-6,
    )
}


class Compiled(NamedTuple):
    """What a program needs on each card. A loop over steps counts as one step."""

    device_bytes: int
    kernels: int
    flops: int


@dataclasses.dataclass(frozen=True)
class Compiler:
    """XLA's GPU compiler, for some cards of one kind."""

    cards: Sequence[jax.Device]

    @classmethod
    def of(cls, card: Card, count: int) -> "Compiler":
        """Raises a `UserError` with the install command if the compiler is missing."""
        if not all(any(importlib.metadata.distributions(name=name)) for name in _NEEDED):
            raise UserError(
                "--target needs XLA's GPU compiler, but no card and no CUDA libraries.\n"
                "Install it with `pip install '.[target]'` in clvit's checkout."
            )
        topology = topologies.get_topology_desc(
            "target", "cuda", target_config=card.description, topology=f"1x1x{count}"
        )
        return cls(topology.devices)

    def compile(self, program: devices.Program, arguments: PyTree) -> tuple[Compiled, PyTree, str]:
        """Returns what the program needs, the shapes of its results, and its optimised HLO."""
        sharding = devices.sharding_over(self.cards)
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
        )
        mapped = program.mapped_over(self.cards)
        lowered = mapped.lower(*shapes)
        compiled = lowered.compile({"xla_gpu_autotune_level": "0"})  # Autotuning needs a card.
        text, count = compiled.as_text(), flops.count(mapped, *shapes) // len(self.cards)
        return Compiled(device_bytes(compiled), kernels(text), count), lowered.out_info, text


def device_bytes(compiled: Any) -> int:
    """Returns the memory that a compiled program needs on each device, its arguments included."""
    needs = compiled.memory_analysis()
    held = needs.argument_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
    return held + needs.temp_size_in_bytes


def kernels(hlo: str) -> int:
    """Counts the kernels that an optimised program launches. A dynamic loop counts as one pass."""
    found = re.findall(r"^(ENTRY )?%(\S+) \(.*?\{$(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    bodies = {name: body for _, name, body in found}

    def count(name: str) -> int:
        total = 0
        for line in bodies[name].splitlines():
            if _RUNS_ANOTHER.search(line):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                inner = bodies.keys() & re.findall(r"%([\w.\-]+)", line)
                total += (int(trips[1]) if trips else 1) * sum(map(count, inner))
            elif _KERNEL.search(line):
                total += 1
        return total

    return count(next(name for is_entry, name, _ in found if is_entry))
