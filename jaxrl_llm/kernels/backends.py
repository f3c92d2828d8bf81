"""Kernels and block sizes by platform. They change speed and memory, never a result beyond rounding."""

from dataclasses import dataclass, replace

from jax.sharding import Mesh

from jaxrl_llm.errors import unknown


@dataclass(frozen=True)
class Backend:
    kernels: str
    """Whose kernels to use where they apply: "tpu", "gpu", or "xla" for the references alone."""
    scan_layers: bool
    """A scan compiles one layer for all. On a CPU it also copies each layer's weights for every token."""
    attention: int
    """Queries and keys in a block of training attention."""
    prompt_cache: int
    """Keys read at a time from the cache of a prompt."""
    response_cache: int
    """Keys read at a time from the cache of a response."""
    prefill: int
    """Tokens of each prompt that are prefilled at a time."""
    readout: int
    """Tokens of each row whose logits exist at a time."""
    row: int
    """The default limit on a packed row's tokens."""
    slots: int
    """The default limit on decode slots for each shard of rows."""
    float32_attention: bool
    """XLA's CPU backend widens a whole bfloat16 array to update a slice of it, so caches there are float32."""
    generation: int = 0
    """The major number of an NVIDIA GPU's compute capability: 8 for Ampere, 9 for Hopper. 0 on other devices."""
    interpret: bool = False
    """Runs an accelerator's path on a CPU, to test it."""


CPU = Backend(
    kernels="xla",
    scan_layers=False,
    attention=64,
    prompt_cache=256,
    response_cache=64,
    prefill=64,
    readout=256,
    row=1024,
    slots=64,
    float32_attention=True,
)
TPU = Backend(
    kernels="tpu",
    scan_layers=True,
    attention=512,
    prompt_cache=512,
    response_cache=512,
    prefill=256,
    readout=512,
    row=4096,
    slots=256,
    float32_attention=False,
)
GPU = replace(TPU, kernels="gpu", attention=1024, generation=9)


def backend_for(mesh: Mesh, kernels: str = "auto") -> Backend:
    """The CPU's sizes are tuned; the accelerators' are reasoned, not measured. `kernels` is "auto" or "xla"."""
    if kernels not in ("auto", "xla"):
        raise unknown("speed.kernels", kernels, ("auto", "xla"))
    device = mesh.devices.flat[0]
    backend = {"cpu": CPU, "tpu": TPU}.get(device.platform, GPU)
    # cuDNN's fused attention needs Ampere or later. AMD's devices give a name here, such as "gfx942".
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if backend is GPU:
        backend = replace(backend, generation=int(generation) if generation.isdigit() else 0)
    lacks_cudnn = backend.kernels == "gpu" and backend.generation < 8
    return replace(backend, kernels="xla") if kernels == "xla" or lacks_cudnn else backend


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
