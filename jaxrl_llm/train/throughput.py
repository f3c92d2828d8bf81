"""How fast a run goes, and how often it compiles."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.core.phases import Phases
from jaxrl_llm.models import Policy


class _Compilations:
    """Counts the programs that this process has compiled or read from the persistent cache."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)

    def _listen(self, event: str, duration_secs: float, **details: Any) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"


compilations = _Compilations()


def rates(step: Phases, metrics: Mapping[str, float], matmul_rate: float) -> dict[str, float]:
    """The metrics of speed, from a step's counts of tokens and its time."""
    seconds = metrics["time/step_s"]
    return {
        "time/tokens_per_s": metrics["tokens/sampled" if step.reward else "tokens/with_loss"] / seconds,
        "time/mfu": model_flops(step, metrics) / seconds / matmul_rate,
        "compilations": compilations.count,
    }


def model_passes(step: Phases) -> tuple[int, int, int]:
    """How many models are read before the updates, the reward's among them, and how many trained and frozen in each."""
    before, trained, frozen = step.algorithm.passes
    return before + len(step.reward.models if step.reward else ()), trained, frozen


def model_flops(step: Phases, metrics: Mapping[str, float]) -> float:
    """The products with weights that a step could not do without: no padding, recomputation or attention scores.

    Other models are counted at the policy's size.
    """
    policy, algorithm = step.policy, step.algorithm
    trunk = 2 * policy.trunk_products
    whole = trunk + 2 * policy.vocab_size * policy.width
    sampling = algorithm.samples * metrics["tokens/prompt"] * trunk + metrics["tokens/sampled"] * whole
    reading = metrics["tokens/prompt"] * trunk + metrics["tokens/with_loss"] * whole
    forward = algorithm.minibatches * (
        metrics["update/prompt_tokens"] * trunk + metrics["update/response_tokens"] * whole
    )
    before, trained, frozen = model_passes(step)
    passes = trained * (2 if policy.has_adapter else 3) + frozen  # Frozen weights need no gradient.
    return sampling + before * reading + passes * algorithm.update_epochs * forward


def matmul_rate(policy: Policy) -> float:
    """The FLOP/s of a large matrix product in the policy's type: measured on one device, and scaled to the mesh."""
    device = (policy.mesh.local_devices or jax.local_devices())[0]
    # Simulated CPU devices share their cores.
    return _measure(device, policy.dtype) * (1 if device.platform == "cpu" else policy.mesh.size)


@functools.cache
def _measure(device: jax.Device, dtype: jnp.dtype) -> float:
    size = 1024 if device.platform == "cpu" else 8192
    matrix = jax.device_put(np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype), device)
    multiply = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))

    def seconds() -> float:
        start = time.perf_counter()
        multiply(matrix).block_until_ready()
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds() for _ in range(10))
