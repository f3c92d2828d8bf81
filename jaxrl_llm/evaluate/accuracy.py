"""A policy's scored answers to each prompt of a data set."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxrl_llm import rollout
from jaxrl_llm.core.generation import Generation
from jaxrl_llm.core.gradient import Learner
from jaxrl_llm.data import Dataset, Example, Formatting
from jaxrl_llm.errors import require
from jaxrl_llm.models import Policy
from jaxrl_llm.parts import POLICY
from jaxrl_llm.rewards import Reward
from jaxrl_llm.rewards.base import Values
from jaxrl_llm.rewards.hosted import Progress, cell
from jaxrl_llm.runtime.collectors import Collector, Draws, Jitted, OnHost, Request, Round
from jaxrl_llm.strategies import Strategy
from jaxrl_llm.types import Params, Rollout, Stop

RESPONSES_AT_ONCE = 256
_PIXEL_BYTES = 2**28


@dataclass(frozen=True)
class Answer:
    """One response to an evaluation prompt, as text, with its reward."""

    example: Example
    completion: str
    length: int
    outcome: float
    """At least 1 if it is right; NaN for unscored."""
    reward: float
    """The whole reward, with any from an environment."""
    logprob: float = math.nan
    """The mean over the tokens that the policy wrote."""
    is_truncated: bool = False


@dataclass(frozen=True)
class Evaluation:
    """A policy's scored answers to all the prompts of a data set."""

    answers: list[Answer]
    """Those to one prompt follow each other."""
    samples: int = dataclasses.field(default=1, kw_only=True)

    @functools.cached_property
    def groups(self) -> list[list[Answer]]:
        """The answers, as one list for each prompt."""
        return [self.answers[first : first + self.samples] for first in range(0, len(self.answers), self.samples)]

    def summary(self) -> dict[str, float]:
        """The figures that a run logs. `accuracy` is the share of scored answers that are right. `scores` gives many
        more. With several `data_source`s, `accuracy/NAME` is each one's.
        """
        sources = collections.defaultdict[str, list[bool]](list)
        for answer in self.answers:
            if (source := cell(answer.example, "data_source")) is not None and not math.isnan(answer.outcome):
                sources[str(source)].append(answer.outcome >= 1)
        scored = np.array([(x.outcome >= 1, x.reward) for x in self.answers if not math.isnan(x.outcome)])
        accuracy, reward = scored.mean(axis=0).tolist() if len(scored) else (math.nan, math.nan)
        return {
            "accuracy": accuracy,
            "reward/mean": reward,
            "length/mean": float(np.mean([answer.length for answer in self.answers])),
            "prompts": len(self.groups),
            "unscored": len(self.answers) - len(scored),
            **{f"accuracy/{name}": float(np.mean(right)) for name, right in sources.items() if len(sources) > 1},
        }


class Evaluator:
    """`evaluator(params)` answers every prompt `sampling.group_size` times, with the same random draws at each call.

    Args:
        models: by name, those that the strategy's roles use.
        formatting: the data set's, for the prompts that a strategy makes.
        device_values: `device_values(weights, rollout)` runs the jitted rewards. It is needed if they read a model.
    """

    def __init__(
        self,
        policy: Policy,
        reward: Reward,
        dataset: Dataset,
        sampling: rollout.Sampling,
        seed: int = 0,
        *,
        episodes: rollout.Episodes | None = None,
        strategy: Strategy | None = None,
        models: Mapping[str, Policy] | None = None,
        formatting: Formatting | None = None,
        device_values: Callable[[Mapping[str, Params], Rollout], Values] | None = None,
    ) -> None:
        self._dataset = dataset
        self._samples = sampling.group_size
        self._tokenizer = policy.tokenizer
        self._key_data = np.asarray(jax.random.key_data(jax.random.key(seed)))
        learner = Learner(policy, models={name: x for name, x in (models or {}).items() if name != POLICY.name})
        scorer = device_values or (lambda weights, sampled: reward.device_values(sampled))
        generation = Generation(learner, reward, sampling, episodes=episodes, scorer=scorer)
        self._on_host = bool((episodes and episodes.on_host) or (strategy and strategy.answers_on_host))
        self._collect: Collector = Jitted(generation)
        if self._on_host:  # A strategy gives one answer for each row, so a prompt is repeated for each sample.
            alone = dataclasses.replace(sampling, group_size=1)
            generation = dataclasses.replace(generation, sampling=alone, strategy=strategy)
            self._collect = OnHost(generation, formatting or Formatting(), answers=True)
        pixels = dataset.image_bytes * (self._samples if self._on_host else 1)
        self.batch_size = max(min(len(dataset), RESPONSES_AT_ONCE // self._samples, _PIXEL_BYTES // (pixels or 1)), 1)
        """In prompts."""

    def __call__(self, params: Params, others: Mapping[str, Params] | None = None) -> Evaluation:
        """Answers all prompts with these weights. `others` has those of the models that the strategy's roles or the
        reward use.
        """
        return Evaluation([x for batch in self.batches(params, others) for x in batch], samples=self._samples)

    def batches(
        self, params: Params, others: Mapping[str, Params] | None = None, start: int = 0
    ) -> Iterator[list[Answer]]:
        """The answers that a call would give, a batch at a time, from the prompt numbered `start` on."""
        dataset, size = self._dataset, self.batch_size
        weights = {**(others or {}), POLICY.name: params}
        require(start % size == 0 or start == len(dataset), f"`start` must be a multiple of the batch size, {size}.")
        for first in range(start, len(dataset), size):
            indices = range(first, min(first + size, len(dataset)))
            rows = np.repeat(indices, self._samples).tolist()
            prompts = dataset.batch(rows, size * self._samples) if self._on_host else dataset.batch(indices, size)
            request = Request(weights, Draws.only(prompts, dataset.examples), self._key_data, first, 0, Progress())
            yield self._answers(rows, self._collect(request).rounds[0])

    def _answers(self, rows: Sequence[int], sampled: Round) -> list[Answer]:
        responses = sampled.rollout
        written = np.maximum(responses.written.sum(axis=-1), 1)
        logprob = np.sum(responses.logprobs * responses.written, axis=-1) / written
        is_truncated = responses.stop == Stop.TOKEN_LIMIT.value
        columns = responses.length, sampled.outcome, sampled.reward, logprob, is_truncated
        texts = (text for group in rollout.completions(self._tokenizer, responses) for text in group)
        fields = zip(rows, texts, *(np.ravel(x).tolist() for x in columns), strict=False)  # The rest is padding.
        return [Answer(self._dataset.examples[row], *rest) for row, *rest in fields]
