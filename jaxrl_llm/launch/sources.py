"""Which examples a run trains on, and which it is evaluated on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict

from jaxrl_llm.data import Example, read_examples
from jaxrl_llm.data.disk_list import View
from jaxrl_llm.envs import Task
from jaxrl_llm.errors import require

_GENERATED = 4096
_FEWEST_ROWS_TO_SPLIT = 100
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    rows: Sequence[Example]
    evaluation: Sequence[Example]
    """From a source of their own; empty if there is none."""
    evaluates: bool = True
    """False for data without gold answers, if only evaluation would need them."""

    @classmethod
    def read(
        cls, config: ConfigDict, task: Task | None, training_needs_answers: bool, evaluation_does: bool
    ) -> "Sources":
        data, count = config.data, config.eval_prompts
        require(count >= 1, f"eval_prompts must be at least 1, but it is {count}. To never evaluate, set eval_every=0.")
        rows = training_rows(config, task)
        evaluation: Sequence[Example] = task.examples(count, held_out=True) if task else []
        if data.eval_path:
            found = read_examples(data.eval_path, data.columns, data.video_frames)
            evaluation = [found[place] for place in _ends(found, min(count, len(found)), first=True)]
        if training_needs_answers:
            _check_answers(config.reward, rows)
        elif evaluation_does and not evaluation and all(example.answer is None for example in rows):
            if config.eval_every:
                _log.info(
                    "%s has no gold answers, so accuracy is not measured. Set data.eval_path for that.", data.path
                )
            return cls(rows, [], evaluates=False)
        if evaluation_does:
            _check_answers(config.eval_reward or config.reward, evaluation)
        return cls(rows, evaluation)

    def rows_to_hold_out(self, config: ConfigDict) -> int:
        if self.evaluation or not (config.eval_every and self.evaluates) or len(self.rows) < _FEWEST_ROWS_TO_SPLIT:
            return 0
        count = min(config.eval_prompts, len(self.rows) // 10)
        return count - count % max(config.data.bundle, 1)

    def split(self, config: ConfigDict, held_out: int) -> tuple[Sequence[Example], Sequence[Example]]:
        """The training and evaluation examples, when the last `held_out` rows are kept out of training."""
        training, held = held_out_split(self.rows, held_out)
        evaluation = self.evaluation or held
        if held:
            _log.info("The last %d rows of %s are held out for evaluation.", len(held), config.data.path)
        if not (config.eval_every and self.evaluates):
            return training, []
        if not evaluation:
            _log.warning(
                "No rows are held out, so accuracy is measured on training prompts. Set data.eval_path to avoid that."
            )
        return training, evaluation or training[: config.eval_prompts]


def training_rows(config: ConfigDict, task: Task | None) -> Sequence[Example]:
    data = config.data
    return task.examples(_GENERATED, config.seed) if task else read_examples(data.path, data.columns, data.video_frames)


def held_out_split(rows: Sequence[Example], count: int) -> tuple[Sequence[Example], Sequence[Example]]:
    held = _ends(rows, count) if count else []
    return View(rows.__getitem__, np.delete(np.arange(len(rows)), held)), [rows[place] for place in held]


def _ends(rows: Sequence[Example], count: int, first: bool = False) -> list[int]:
    """The places of the last or first `count` rows. Of a mixture, each part gives some in proportion to its size."""
    parts = np.fromiter((x.share.part for x in rows if x.share), int) if rows[0].share else np.zeros(len(rows), int)
    members = [np.flatnonzero(parts == part)[:: 1 if first else -1] for part in np.unique(parts)]
    return sorted(int(place) for places in members for place in places[: count * len(places) // len(rows)])


def _check_answers(reward: str, examples: Sequence[Example]) -> None:
    missing = (example for example in examples if example.answer is None)
    if (first := next(missing, None)) is not None:
        count = 1 + sum(1 for _ in missing)
        found = f"{count} of {len(examples)} rows have no 'answer' (first: {first.place})"
        require(count < len(examples), f"The reward '{reward}' needs gold answers, but {found}. Add them.")
        _log.warning("%s. The reward '%s' leaves their responses unscored.", found, reward)
