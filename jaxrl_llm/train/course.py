"""Training steps that draw their own prompts from a data set."""

from typing import Any

from jaxrl_llm.core.state import TrainState
from jaxrl_llm.curricula import Syllabus
from jaxrl_llm.data import Dataset
from jaxrl_llm.train.step import Step


class Course:
    """The training loop for a notebook. The prompts come in the data's order, or as the algorithm's curriculum chooses.

    Start with `state = course.start(step.init(params, key))`. Then each `state, metrics = course(state)` is one step.

    Args:
        seed: shuffles the data. None takes it in order, unless a curriculum chooses the prompts.
        bundle: keeps this many neighbouring rows in the same batch.
    """

    def __init__(
        self, step: Step, dataset: Dataset, prompts_per_step: int, seed: int | None = 0, bundle: int = 1
    ) -> None:
        self._step = step
        self._prompts = step.runtime.prompt_source(Syllabus(dataset, prompts_per_step, seed), bundle)

    def start(self, state: TrainState) -> TrainState:
        """Makes a new state ready for its first step: a curriculum gets its memory, and may measure the policy."""
        return self._prompts.start(state)

    def __call__(self, state: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """Takes one step on the next prompts, and returns the new state and the step's metrics."""
        return self._step.on_prompts_from(self._prompts, state)
