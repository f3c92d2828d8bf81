"""Measuring a model that is trained without the policy, by its loss's metrics on held-out rows."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from jaxrl_llm.core.scored import Scored
from jaxrl_llm.core.state import TrainState, other_weights
from jaxrl_llm.data import Dataset
from jaxrl_llm.evaluate import Evaluation
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.hosted import Progress
from jaxrl_llm.runtime.collectors import Draws, Request
from jaxrl_llm.train.step import Step
from jaxrl_llm.types import Metrics


@dataclass(frozen=True)
class Validation(Evaluation):
    batches: list[dict[str, float]]

    def summary(self) -> dict[str, float]:
        """`accuracy` is that on pairs, or if there are none on labels. `X/accuracy` is a mean over all of `X/count`."""
        columns, found = {name: np.array([x[name] for x in self.batches]) for name in self.batches[0]}, {}
        for name, values in columns.items():
            weights = columns.get(f"{name.partition('/')[0]}/count", columns["prompts"])
            if name == "prompts" or name.endswith("/count"):
                found[name] = values.sum().item()
            elif weights.any():
                found[name] = np.average(values, weights=weights).item()
        return {"accuracy": found.get("pairs/accuracy", found.get("labels/accuracy", math.nan))} | found


class Validator:
    """`validator(state)` collects and prepares each row as a step would, with the same random draws each time."""

    def __init__(self, step: Step, dataset: Dataset, size: int) -> None:
        self._step = step
        self._dataset = dataset
        self._size = size
        self._measure = jax.jit(self._measured)

    def __call__(self, state: TrainState) -> Validation:
        dataset, collect, batches = self._dataset, self._step.runtime.sampler(), []
        for start in range(0, len(dataset), self._size):
            prompts = dataset.batch(range(start, min(start + self._size, len(dataset))), self._size)
            request = Request.of(state, Draws.only(prompts, dataset.examples), Progress())
            metrics = hosts.fetch(self._measure(state, collect(request._replace(draw=0)).scored))
            batches.append({name: x.item() for name, x in metrics.items()})
        return Validation([], batches)

    def _measured(self, state: TrainState, scored: Scored) -> Metrics:
        step, loss = self._step, self._step.algorithm.objective
        _, batch = step.prepare(state, step.batch(scored.rollout, scored.values))
        others = other_weights(step.learner, state)
        value, metrics = loss(
            step.learner.read(state.params, batch, loss.readouts, loss.relevant(batch), others), batch
        )
        return step.policy.layout.constrain(metrics | {"loss": value, "prompts": (batch.prompts.length > 0).sum()})
