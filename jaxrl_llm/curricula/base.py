"""A curriculum: which rows a step trains on, given how the steps before it went."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from jaxrl_llm.curricula.syllabus import Syllabus
from jaxrl_llm.data import Example

CURRICULUM = "curriculum"
"""The key of a curriculum's state in `TrainState.memory`."""

State: TypeAlias = Any
"""A pytree of NumPy arrays, whose shapes and types never change. Numbers are kept in 32 bits."""


class Results(NamedTuple):
    """What a curriculum learns from: the rewards of the N groups that a step sampled, those that a refill discarded
    among them. Each has a scored response.
    """

    rows: np.ndarray
    """`[N]`: their places in the data."""
    rewards: np.ndarray
    """`[N,G]`, before any transform. NaN stands for all but the policy's own, fresh, unguided and scored responses."""
    outcomes: np.ndarray
    """The same, and at least 1 for a right response."""

    @property
    def pass_rates(self) -> np.ndarray:
        """For each group, the share of its scored responses that are right."""
        return np.mean(self.outcomes >= 1, axis=1, where=~np.isnan(self.rewards))

    @property
    def advantages(self) -> np.ndarray:
        """Each reward, standardised in its group with the population's standard deviation. They are 0 if a group's
        rewards are all equal.
        """
        rewards = self.rewards.astype(np.float64)
        spread = np.nanstd(rewards, axis=1, keepdims=True)
        return (rewards - np.nanmean(rewards, axis=1, keepdims=True)) / np.where(spread > 0, spread, np.inf)


class Examiner(Protocol):
    """A curriculum's access to the policy as it is now. Every host must ask it the same things."""

    @property
    def step(self) -> int:
        """How many steps the policy has been trained for."""

    @property
    def draws(self) -> int:
        """How many batches of prompts the run has drawn so far."""

    def pass_rates(self, problems: Sequence[Example]) -> np.ndarray:
        """For each problem, the share of right ones among `group_size` new responses. It is NaN if none was scored, or
        if a new problem does not fit the data's batches.
        """

    def states(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """For each row, the last hidden states of its prompt's tokens, `[length,D]`."""


@dataclass(frozen=True, eq=False)
class Curriculum:
    """Chooses each step's prompts. Its functions change none of their arguments, keep nothing themselves, and do the
    same on every host.
    """

    init: Callable[[Syllabus], State]
    """It is also called on resuming, for the shapes."""
    choose: Callable[[State, Syllabus, int], Any]
    """`choose(state, syllabus, draw)` gives `syllabus.count` rows. The state may be a few steps old."""
    observe: Callable[[State, Syllabus, Results], State] = lambda state, syllabus, results: state
    """Gives the next state from a step's `Results`, after its update."""
    measure: Callable[[State, Syllabus, Examiner], State] = lambda state, syllabus, examiner: state
    """Gives the next state by asking the policy: before the first step, and after each `observe`."""
    metrics: Callable[[State, Syllabus], Mapping[str, float]] = lambda state, syllabus: {}
    """Gives numbers to log, under `curriculum/`."""
    written: Callable[[State, Syllabus], Sequence[Example]] = lambda state, syllabus: ()
    """Gives the curriculum's own problems, whose rows follow the data's. The list may only grow."""
