"""Sharing a device's memory out between the cache and the update's activations, where the user has not."""

import math
from typing import TYPE_CHECKING, Any

import jax

from jaxrl_llm.parallel.capacity import bytes_per_device
from jaxrl_llm.parts import POLICY
from jaxrl_llm.rollout.sizes import cache_tokens_in
from jaxrl_llm.train import activations

if TYPE_CHECKING:
    from jaxrl_llm.train.step import Step

_USABLE = 0.9  # Of what the counts leave. The rest is for the batch, the programs and gaps between allocations.


def resident_bytes(step: "Step") -> int:
    """What the state takes on each of the trainer's devices, without any buffers of the algorithm's parts."""

    def size(tree: Any) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))

    trained = step.policy.split(step.policy.abstract_params)[0]
    # A step that is only used to sample and score can do without an optimiser.
    moments = size(jax.eval_shape(step.optimizer.init, trained)) / max(size(trained), 1) if step.optimizer else 0
    total = 0.0
    for name, policy in step.policies.items():
        if name in step.outposts:
            continue
        own, frozen = map(bytes_per_device, policy.split(policy.abstract_params))
        if name in step.algorithm.frozen_models:
            own = own * policy.dtype.itemsize // 4
        is_copy = name != POLICY.name and name not in step.learner.models
        total += own * (1 + moments * _is_trained(step, name)) + frozen * (not is_copy)
    return int(total)


def activation_bytes(step: "Step", free_bytes: int) -> int:
    """What each trained model may take for activations, if a device has `free_bytes` beside the state."""
    here = {name: policy for name, policy in step.policies.items() if name not in step.outposts}
    trained = [activations.fixed_bytes(x, True) for name, x in here.items() if _is_trained(step, name)]
    frozen = [activations.fixed_bytes(x, False) for name, x in here.items() if not _is_trained(step, name)]
    return max(int(_USABLE * (free_bytes - sum(trained) - sum(frozen)) / max(len(trained), 1)), 1)


def sized(step: "Step") -> "Step":
    """The step with a limit on its cache and on its activations, where it had none."""
    free = step.policy.backend.memory - resident_bytes(step)
    tokens = step.sampling.cache_tokens or cache_tokens_in(step.policy.for_sampling, free)
    return step.limited(tokens, step.learner.microbatching.activation_bytes or activation_bytes(step, free))


def _is_trained(step: "Step", name: str) -> bool:
    return step.algorithm.objective.uses_policy if name == POLICY.name else step.algorithm.other_models[name].trained
