"""What a curriculum may ask of the policy between steps."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm import readouts
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.core.state import TrainState, own_weights
from jaxrl_llm.curricula import Results
from jaxrl_llm.data import Dataset, Example
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parts import POLICY
from jaxrl_llm.rewards.hosted import Progress
from jaxrl_llm.rollout import Environment
from jaxrl_llm.runtime.collectors import Collected, Collector, Draws, Request
from jaxrl_llm.types import Batch, Params, Prompts


def results_of(collected: Collected) -> Results:
    """The policy's own samples in all rounds, for the prompts that have a scored one."""
    columns = []
    for one in collected.rounds:
        counts = one.is_own & ~np.isnan(one.reward)
        columns.append((one.rollout.prompts.ids, *(np.where(counts, x, np.nan) for x in (one.reward, one.outcome))))
    rows, rewards, outcomes = map(np.concatenate, zip(*columns, strict=True))
    is_scored = ~np.isnan(rewards).all(axis=1)
    return Results(rows[is_scored], rewards[is_scored], outcomes[is_scored])


class PolicyProbe:
    """Measures the policy on `size` prompts at a time. `collect` must sample plainly, with no hint or refill."""

    def __init__(self, phases: Phases, collect: Collector, dataset: Dataset, size: int) -> None:
        self.collect = collect
        self.dataset = dataset
        self.size = size
        self.hidden_states = jax.jit(self._hidden_states)
        self._phases = phases

    def extended(self, problems: Sequence[Example]) -> Dataset:
        """The data, and `problems` after it."""
        episodes = self._phases.algorithm.episodes

        def shown(problem: Example) -> Example:
            if episodes and isinstance(episodes.environment, Environment) and not problem.source:
                return episodes.environment.prompted([problem])[0]
            return problem

        return self.dataset.extended(problems, shown)

    def _hidden_states(self, params: Params, prompts: Prompts) -> Array:
        # As a response to its own first token, each token of a prompt comes just before one target.
        exists = (jnp.arange(prompts.tokens.shape[1]) < prompts.length[:, None])[:, None]
        first = Prompts(prompts.tokens[:, :1], jnp.minimum(prompts.length, 1), prompts.ids, images=prompts.images)
        batch = Batch(first, jnp.roll(prompts.tokens, -1, axis=1)[:, None], prompts.length[:, None], exists)
        hidden = self._phases.learner.read(params, batch, {"hidden": readouts.hidden})["hidden"]
        return self._phases.policy.layout.constrain(hidden[:, 0])


class StateExaminer:
    """The `curricula.Examiner` of one training state. It counts the tokens that it has `sampled`."""

    def __init__(self, probe: PolicyProbe, state: TrainState) -> None:
        self._probe = probe
        self._weights = own_weights(state)
        step, draws, key_data = hosts.fetch((state.step, state.draws, state.key))
        self.step = int(step)
        self.draws = int(draws)
        self.sampled = 0
        self._random = np.random.RandomState([*key_data.tolist(), self.step])

    def pass_rates(self, problems: Sequence[Example]) -> np.ndarray:
        probe = self._probe
        rates = np.full(len(problems), np.nan, np.float32)
        dataset, first = probe.extended(problems), len(probe.dataset)
        fitting = filter(dataset.fits, range(first, len(dataset)))
        while rows := list(itertools.islice(fitting, probe.size)):
            key_data = self._random.randint(2**32, size=2, dtype=np.uint32)
            draws = Draws.only(dataset.batch(rows, probe.size), dataset.examples)
            collected = probe.collect(
                Request(self._weights, draws, key_data, self.draws, self.step, Progress(self.step))
            )
            results = results_of(collected)
            rates[results.rows - first] = results.pass_rates
            self.sampled += int(collected.scored.metrics["tokens/sampled"])
        return rates

    def states(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        probe = self._probe
        for first in range(0, len(rows), probe.size):
            prompts = probe.dataset.batch(rows[first : first + probe.size], probe.size)
            hidden = hosts.fetch(probe.hidden_states(self._weights[POLICY.name], prompts))
            yield from (x[:length] for x, length in zip(hidden, np.asarray(prompts.length), strict=True) if length)
