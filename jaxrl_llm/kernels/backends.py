"""Kernels and block sizes by platform. They change speed and memory, never a result beyond rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from jaxrl_llm.errors import require, unknown
from jaxrl_llm.parallel.capacity import capacity_of


@dataclass(frozen=True)
class Backend:
    kernels: str
    """Whose kernels to use where they apply: "tpu", "gpu", or "xla" for the references alone."""
    scan_layers: bool
    """Whether the update compiles one layer for all. On a CPU, copying weights out of their stack costs too much."""
    attention: int
    """Queries and keys in a block of training attention."""
    page: int
    """Tokens in a page of the cache."""
    prefill: int
    """Tokens of a row that are prefilled at a time: a whole number of pages."""
    prefill_rows: int
    """Such rows in each shard."""
    readout: int
    """Tokens of each row whose logits exist at a time."""
    row: int
    """The default limit on a packed row's tokens."""
    slots: int
    """The default limit on decode slots for each shard of rows."""
    fewest_slots: int
    """With fewer slots in a shard a token is bound by reading the weights, so narrowing to them gains little."""
    cache_share: float
    """The share of the memory that is free while sampling which the cache may take."""
    float32_activations: bool
    """XLA's CPU backend widens a whole bfloat16 array to update a slice of it, so caches there are float32."""
    reads_whole_segments: bool = False
    """Whether decoding reads every page of the pool's segments that are in use, and so needs no loop."""
    drafts: int = 0
    """The most tokens to guess for each slot, where the guesses keep a pass within `fewest_slots` tokens.

    On a CPU a pass costs in proportion to its tokens, so no guess pays.
    """
    memory: int = 2**32
    """The bytes of each device that JAX may use."""
    generation: int = 0
    """The major number of an NVIDIA GPU's compute capability: 8 for Ampere, 9 for Hopper. 0 on other devices."""
    interpret: bool = False
    """Runs an accelerator's path on a CPU, to test it."""


CPU = Backend(
    kernels="xla",
    scan_layers=False,
    attention=64,
    page=64,
    prefill=64,
    prefill_rows=4,
    readout=256,
    row=1024,
    slots=64,
    fewest_slots=16,
    cache_share=0.25,
    float32_activations=True,
)
TPU = Backend(
    kernels="tpu",
    scan_layers=True,
    attention=512,
    page=256,
    prefill=256,
    prefill_rows=4,
    readout=512,
    row=8192,
    slots=256,
    fewest_slots=128,
    cache_share=0.85,
    float32_activations=False,
    drafts=3,
)
GPU = replace(
    TPU,
    kernels="gpu",
    attention=1024,
    page=128,
    prefill=512,
    readout=1024,
    row=20480,
    slots=1024,
    cache_share=0.94,
    reads_whole_segments=True,
    generation=9,
)
_BY_PLATFORM = {"cpu": CPU, "tpu": TPU, "gpu": GPU}
_CHOICES = ("auto", "xla", "gpu", "tpu")


def backend_for(devices: Sequence[jax.Device], kernels: str = "auto") -> Backend:
    """The CPU's sizes are tuned; the accelerators' are reasoned from their compilers' output, not measured.

    Args:
        kernels: "xla" does without the accelerators' own. "gpu" and "tpu" run that platform's path on a CPU.
    """
    if kernels not in _CHOICES:
        raise unknown("speed.kernels", kernels, _CHOICES)
    device = devices[0]
    backend = replace(_BY_PLATFORM.get(device.platform, GPU), memory=capacity_of(devices))
    if kernels in _BY_PLATFORM and kernels != device.platform:
        require(backend.float32_activations, f"speed.kernels={kernels} cannot run on a {device.platform}. Use auto.")
        return replace(_BY_PLATFORM[kernels], memory=backend.memory, cache_share=backend.cache_share, interpret=True)
    if backend.kernels == "gpu":
        # cuDNN's fused attention needs Ampere or later. AMD's devices give a name here, such as "gfx942".
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        generation = int(major) if major.isdigit() else 0
        backend = replace(backend, generation=generation, kernels="gpu" if generation >= 8 else "xla")
    return replace(backend, kernels="xla") if kernels == "xla" else backend


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
