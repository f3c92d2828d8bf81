"""The largest step that a config allows: every prompt and response at its limit, and nothing skipped."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from jaxrl_llm.core.generation import Generation
from jaxrl_llm.core.gradient import Named
from jaxrl_llm.core.state import own_weights
from jaxrl_llm.kernels import round_up
from jaxrl_llm.models import Policy
from jaxrl_llm.parts import POLICY
from jaxrl_llm.rollout.sizes import Sizes
from jaxrl_llm.runtime.collectors import Jitted, OnHost
from jaxrl_llm.runtime.placement import PlacedModel, local_state
from jaxrl_llm.runtime.sampler_weights import SamplerWeights
from jaxrl_llm.train import Step, TrainState
from jaxrl_llm.types import Params, Prompts


@dataclass(frozen=True)
class Workload:
    step: Step
    batch: Prompts
    """On the host. Only its shapes count."""
    eval_prompts: int = 0
    """How many are evaluated at once."""
    staleness: int = 0
    sampler_mesh: Mesh | None = None

    def limited(self, cache_tokens: int | None, activation_bytes: int) -> "Workload":
        """With other limits, which leave the state as it is."""
        changed = replace(self, step=self.step.limited(cache_tokens, activation_bytes))
        vars(changed)["state"] = self.state
        return changed

    @property
    def prompts(self) -> int:
        return len(self.batch.length)

    @property
    def prompt_tokens(self) -> int:
        return self.batch.tokens.shape[1]

    @property
    def samples_during_update(self) -> bool:
        """Whether the sampler's cache lies on the trainer's devices while the update runs."""
        return bool(self.staleness and self.step.algorithm.plays_on_host and not self.sampler_mesh)

    @property
    def placed(self) -> Mapping[str, PlacedModel]:
        return self.step.runtime.placed

    @property
    def has_sampler_weights(self) -> bool:
        """Whether the sampler works on a copy of the weights."""
        return bool(self.step.algorithm.samples and (self.staleness or self.sampler_mesh))

    @property
    def collector(self) -> Jitted | OnHost:
        return self.step.runtime.sampler(self.sampler_mesh if self.has_sampler_weights else None)

    @property
    def sampler(self) -> Generation:
        return self.collector.generation

    @property
    def sampling_policy(self) -> Policy:
        """The model as the sampler runs it."""
        return self.sampler.policy.sampler(self.step.sampling.int8)

    @property
    def responses(self) -> int:
        return self.prompts * self.step.sampling.group_size

    @property
    def new_tokens(self) -> int:
        stored = self.batch.stored.tokens.shape[-1] if self.batch.stored else 0
        return max(self.step.sampling.max_new_tokens * self.step.algorithm.samples, stored)

    @functools.cached_property
    def sizes(self) -> Sizes:
        policy, on_host = self.sampling_policy, self.step.algorithm.plays_on_host
        return Sizes.of(policy, self.step.sampling, self.prompts, self.prompt_tokens, on_host)

    @functools.cached_property
    def _microbatching(self) -> tuple[int, str]:
        step = self.step
        shape = self.prompts // step.algorithm.minibatches, step.sampling.group_size, self.prompt_tokens
        return step.learner.microbatching.chosen(step.policy, *shape, self.new_tokens)

    @property
    def row_length(self) -> int:
        return self._microbatching[0]

    @property
    def remat(self) -> str:
        return self._microbatching[1]

    @property
    def responses_in_row(self) -> int:
        return min((self.row_length - self.prompt_tokens + 1) // self.new_tokens, self.step.sampling.group_size)

    @property
    def updates(self) -> int:
        return self.step.algorithm.update_epochs * self.step.algorithm.minibatches

    def microbatches_on(self, policy: Policy) -> int:
        """In one update."""
        group_size, groups = self.step.sampling.group_size, self.prompts // self.step.algorithm.minibatches
        whole_groups = self.row_length // (self.prompt_tokens - 1 + group_size * self.new_tokens)
        rows = -(-groups // whole_groups) if whole_groups else groups * -(-group_size // self.responses_in_row)
        shards = policy.layout.count("rows")
        return round_up(rows, shards) // shards

    @functools.cached_property
    def state(self) -> TrainState:
        """Abstract."""
        return self.step.abstract_state(self.batch)

    @property
    def local_state(self) -> TrainState:
        """The part of it that is on the trainer's devices."""
        return local_state(self.state, self.placed)

    @functools.cached_property
    def sampler_weights(self) -> Named:
        """Those that the sampler's programs read. Abstract."""
        weights = own_weights(self.state)
        if self.has_sampler_weights:
            weights = SamplerWeights(self.step, self.placed, self.sampler_mesh).abstract(weights)
        return self.collector.own_weights(weights)

    @property
    def sampler_params(self) -> Params:
        return self.sampler_weights[POLICY.name]
