"""TPU slices and sets of GPUs by name. This module imports JAX only when asked for devices."""

import importlib.util
import math
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxrl_llm.errors import UserError, require

GIB = 2**30
GPU_SHARE = 0.95
"""The share of a GPU's memory that the commands claim. The rest is for CUDA itself, its graphs and NCCL."""
_GPUS_IN_A_HOST = 8


class Chip(NamedTuple):
    """From the makers' specifications. Rates are for one chip and one second."""

    memory_bytes: int
    flops: float
    """In bfloat16."""
    memory_rate: float
    """For a GPU, nine tenths of the specification's, which is what a plain copy reaches."""
    link_rate: float
    """Both directions of one axis of a TPU's network; one direction of NVLink."""
    dimensions: int
    """Of a TPU's network; 0 for a GPU."""
    cores: int
    """What the number in a slice's name counts, for each chip."""
    most_chips: int
    accelerator_type: str


CHIPS = {
    "v4": Chip(32 * GIB, 275e12, 1200e9, 90e9, 3, 2, 4096, "v4"),
    "v5e": Chip(16 * GIB, 197e12, 819e9, 90e9, 2, 1, 256, "v5litepod"),
    "v5p": Chip(95 * GIB, 459e12, 2765e9, 180e9, 3, 2, 4096, "v5p"),
    "v6e": Chip(32 * GIB, 918e12, 1640e9, 180e9, 2, 1, 256, "v6e"),
    "a100": Chip(int(79.1 * GIB), 312e12, 1800e9, 300e9, 0, 1, 1024, "NVIDIA A100-SXM4-80GB"),
    "h100": Chip(int(79.1 * GIB), 989e12, 3000e9, 450e9, 0, 1, 1024, "NVIDIA H100 80GB HBM3"),
    "h200": Chip(139 * GIB, 989e12, 4300e9, 450e9, 0, 1, 1024, "NVIDIA H200"),
}

# What XLA's GpuTargetConfigProto says of a card besides its memory.
_AMPERE = """
    shared_memory_per_block_optin: 166912 shared_memory_per_core: 167936 core_count: 108 fpus_per_core: 64
    l2_cache_size: 41943040 clock_rate_ghz: 1.41 cuda_compute_capability { major: 8 }
"""
_HOPPER = """
    shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
    l2_cache_size: 52428800 clock_rate_ghz: 1.98
    cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
"""
_ANY_CARD = """
    threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 shared_memory_per_block: 49152
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    registers_per_core_limit: 65536 registers_per_block_limit: 65536
"""


@dataclass(frozen=True)
class Slice:
    """`count` like slices of `chips` each."""

    generation: str
    chips: int
    count: int = 1

    @classmethod
    def named(cls, name: str, count: int = 1) -> "Slice":
        match = re.fullmatch(r"(\w+)-(\d+)", name.lower().replace("v5litepod", "v5e"))
        if not match or match[1] not in CHIPS:
            raise UserError(f"Unknown slice '{name}'. Give {', '.join(CHIPS)} with a size, as in v5e-16 or h100-8.")
        chip = CHIPS[match[1]]
        sizes = [2**n * chip.cores for n in range(2, int(math.log2(chip.most_chips)) + 1)]
        sizes = {0: [1, 2], 2: [1], 3: []}[chip.dimensions] + sizes
        require(int(match[2]) in sizes, f"There is no slice '{name}'. The sizes of {match[1]} are {sizes}.")
        require(count >= 1, f"--slices must be at least 1, but it is {count}.")
        require(
            count == 1 or chip.dimensions > 0, f"GPUs have no slices. Give their whole number, as in {match[1]}-16."
        )
        return cls(match[1], int(match[2]) // chip.cores, count)

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def is_gpu(self) -> bool:
        return self.chip.dimensions == 0

    @property
    def capacity(self) -> int:
        """The bytes of each chip that a run may use."""
        return int(self.chip.memory_bytes * GPU_SHARE) if self.is_gpu else self.chip.memory_bytes

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * self.chip.cores}"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a TPU slice: as near to a square or cube as powers of two allow."""
        each, extra = divmod(int(math.log2(self.chips)), self.chip.dimensions)
        shape = tuple(2 ** (each + (axis >= self.chip.dimensions - extra)) for axis in range(self.chip.dimensions))
        return (2, 2, 1) if shape == (1, 2, 2) else shape

    def variables(self) -> dict[str, str]:
        """The environment in which the compiler needs no such chip, and does not ask the cloud's metadata server."""
        if self.is_gpu:
            flags = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
            return {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": flags.strip()}
        return {
            "JAX_PLATFORMS": "cpu",
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": f"{self.chip.accelerator_type}-{self.chips * self.chip.cores}",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }

    def devices(self) -> list[Any]:
        """Devices that can be compiled for, and not run on."""
        from jaxrl_llm.parallel import capacity

        devices = self._gpus() if self.is_gpu else self._tpus()
        capacity.describe(devices[0].device_kind, self.capacity)
        return devices

    def _gpus(self) -> list[Any]:
        require(
            any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
            "Planning needs the GPU compiler, which runs on any Linux machine. Install it: pip install 'jax[cuda13]'",
        )
        from jax.experimental import topologies

        chip, in_host = self.chip, min(self.chips, _GPUS_IN_A_HOST)
        card = f"""
            gpu_device_info {{
                {_ANY_CARD} {_AMPERE if self.generation == "a100" else _HOPPER}
                memory_bandwidth: {int(chip.memory_rate)} device_memory_size: {chip.memory_bytes}
            }}
            platform_name: "CUDA" device_description_str: "{chip.accelerator_type}"
            dnn_version_info {{ major: 9 minor: 24 }} runtime_version {{ major: 13 }}
        """
        shape = f"1x{self.chips // in_host}x{in_host}"
        return list(topologies.get_topology_desc(platform="cuda", target_config=card, topology=shape).devices)

    def _tpus(self) -> list[Any]:
        require(
            importlib.util.find_spec("libtpu") is not None,
            "Planning needs the TPU compiler, which runs on any Linux machine. Install it: pip install 'jax[tpu]'",
        )
        require(
            os.environ.get("TPU_SKIP_MDS_QUERY") == "1",
            "Put `Slice.variables()` in the environment before importing JAX, or libtpu will look for a cloud.",
        )
        from jax.experimental import topologies

        has_cubes = self.chip.dimensions == 3 and min(self.shape) >= 4
        topology = topologies.get_topology_desc(
            platform="tpu",
            topology_name=f"{self.generation}:{'x'.join(map(str, self.shape))}",
            chip_config_name="megacore" if self.chip.cores == 2 else "default",
            chips_per_host_bounds=(1, 1, 1) if self.chips == 1 else (2, 2, 1),
            num_slices=self.count,
            wrap=(has_cubes,) * 3,
        )
        return list(topology.devices)


def claim_gpu_memory() -> None:
    """Lets JAX take `GPU_SHARE` of each GPU, and not three quarters, unless the user has said how much.

    It must be called before JAX first looks for devices.
    """
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))
