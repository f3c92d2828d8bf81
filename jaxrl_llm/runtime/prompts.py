"""Prompt sources say which rows come next: those in the data's order, or those that a curriculum chooses."""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import numpy as np

from jaxrl_llm.core.state import TrainState
from jaxrl_llm.curricula import Curriculum, Syllabus
from jaxrl_llm.curricula.base import CURRICULUM, State
from jaxrl_llm.data import Example
from jaxrl_llm.errors import require
from jaxrl_llm.parallel import hosts
from jaxrl_llm.runtime.collectors import Carry, Collected, Draws, remember
from jaxrl_llm.runtime.policy_probe import PolicyProbe, StateExaminer, results_of
from jaxrl_llm.types import Prompts

_log = logging.getLogger(__name__)


class PromptSource(Protocol):
    def at(self, state: TrainState) -> Draws: ...

    def initial_carry(self) -> Carry:
        """What it keeps in a state's `memory`, before it has seen the policy."""
        return {}

    def start(self, state: TrainState) -> TrainState:
        """Makes a new state ready for its first step."""
        return state

    def observe(self, state: TrainState, collected: Collected) -> tuple[TrainState, dict[str, float]]:
        """After the update on what was `collected`: the state with what it has learned from that, and its metrics."""
        return state, {}


class Given(PromptSource):
    """For one step. `prompts` gives the batch for each of its rounds of sampling, from 0."""

    def __init__(self, prompts: Callable[[int], Prompts], examples: Sequence[Example]) -> None:
        self._prompts = prompts
        self._examples = examples

    def at(self, state: TrainState) -> Draws:
        first = int(hosts.fetch(state.draws))
        return Draws(lambda draw: self._prompts(draw - first), self._examples)


class InOrder(PromptSource):
    """The data's rows, shuffled anew for each epoch if there is a seed. Those of a `bundle` stay together."""

    def __init__(self, syllabus: Syllabus, bundle: int = 1) -> None:
        self._syllabus = syllabus
        self._bundle = bundle

    def at(self, state: TrainState) -> Draws:
        return Draws(self.prompts, self._syllabus.dataset.examples)

    def prompts(self, draw: int) -> Prompts:
        dataset = self._syllabus.dataset
        return dataset.batch(dataset.indices(draw, self._syllabus.count, self._syllabus.seed, self._bundle))


class ByCurriculum(PromptSource):
    def __init__(self, curriculum: Curriculum, syllabus: Syllabus, probe: PolicyProbe) -> None:
        self._curriculum = curriculum
        self._syllabus = syllabus
        self._probe = probe
        self._first = _narrowed(curriculum.init(syllabus))

    def at(self, state: TrainState) -> Draws:
        own, count = self._recalled(state), self._syllabus.count
        dataset = self._probe.extended(self._curriculum.written(own, self._syllabus))

        def prompts(draw: int) -> Prompts:
            rows = np.asarray(self._curriculum.choose(own, self._syllabus, draw))
            require(
                rows.shape == (count,) and rows.dtype.kind in "iu" and 0 <= rows.min() <= rows.max() < len(dataset),
                f"A curriculum must choose {count} rows from 0 to {len(dataset) - 1}, not {rows!s:.80}.",
            )
            return dataset.batch(rows.tolist())

        return Draws(prompts, dataset.examples)

    def initial_carry(self) -> Carry:
        return {CURRICULUM: self._first}

    def start(self, state: TrainState) -> TrainState:
        state, metrics = self._measured(state, self._first)
        if tokens := metrics["curriculum/measured_tokens"]:
            _log.info("The curriculum sampled %d tokens to measure the prompts.", tokens)
        return state

    def observe(self, state: TrainState, collected: Collected) -> tuple[TrainState, dict[str, float]]:
        before = self._recalled(state)
        with hosts.together("updating the curriculum"):
            own = _narrowed(self._curriculum.observe(before, self._syllabus, results_of(collected)))
        return self._measured(state, own)

    def _recalled(self, state: TrainState) -> State:
        require(CURRICULUM in state.memory, "The curriculum has no state yet. Call `state = course.start(state)`.")
        return jax.tree.map(np.array, hosts.fetch(state.memory[CURRICULUM]))

    def _measured(self, state: TrainState, own: State) -> tuple[TrainState, dict[str, float]]:
        examiner = StateExaminer(self._probe, state)
        own = _narrowed(self._curriculum.measure(own, self._syllabus, examiner))
        before, after = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (self._first, own))
        require(before == after, f"A curriculum's state must keep its shapes and types, but {before} became {after}.")
        metrics = {**self._curriculum.metrics(own, self._syllabus), "measured_tokens": examiner.sampled}
        return remember(state, {CURRICULUM: own}), {f"curriculum/{name}": float(x) for name, x in metrics.items()}


def _narrowed(state: State) -> State:
    """In the types that devices and checkpoints keep."""
    return jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)), state)
