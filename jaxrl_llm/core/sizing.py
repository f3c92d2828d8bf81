"""Sharing a device's memory out between the cache and the update's activations, where the user has not."""

import math
from collections.abc import Collection
from typing import Any

import jax

from jaxrl_llm.core import activations
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.models import Policy
from jaxrl_llm.parallel.capacity import bytes_per_device
from jaxrl_llm.parts import POLICY

_USABLE = 0.9  # Of what the counts leave. The rest is for the batch, the programs and gaps between allocations.


def resident_bytes(phases: Phases, elsewhere: Collection[str]) -> int:
    """What the state takes on each of the trainer's devices, without the parts' buffers and the models `elsewhere`."""

    def size(tree: Any) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))

    trained = phases.policy.split(phases.policy.abstract_params)[0]
    # A step that is only used to sample and score can do without an optimiser.
    moments = size(jax.eval_shape(phases.optimizer.init, trained)) / max(size(trained), 1) if phases.optimizer else 0
    total = 0.0
    for name, policy in _resident(phases, elsewhere).items():
        own, frozen = map(bytes_per_device, policy.split(policy.abstract_params))
        if name in phases.algorithm.frozen_models:
            own = own * policy.dtype.itemsize // 4
        is_copy = name in phases.generation.copies
        total += own * (1 + moments * _is_trained(phases, name)) + frozen * (not is_copy)
    return int(total)


def activation_bytes(phases: Phases, elsewhere: Collection[str], free_bytes: int) -> int:
    """What each trained model may take for activations, if a device has `free_bytes` beside the state."""
    policies = _resident(phases, elsewhere)
    fixed = sum(activations.fixed_bytes(policy, _is_trained(phases, name)) for name, policy in policies.items())
    trained = sum(_is_trained(phases, name) for name in policies)
    return max(int(_USABLE * (free_bytes - fixed) / max(trained, 1)), 1)


def _resident(phases: Phases, elsewhere: Collection[str]) -> dict[str, Policy]:
    return {name: policy for name, policy in phases.generation.policies.items() if name not in elsewhere}


def _is_trained(phases: Phases, name: str) -> bool:
    algorithm = phases.algorithm
    return algorithm.objective.uses_policy if name == POLICY.name else algorithm.other_models[name].trained
