"""A reward's component that runs on the host."""

import base64
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.data import Example
from jaxrl_llm.data.examples import find_column
from jaxrl_llm.data.messages import Messages, prefill_of
from jaxrl_llm.errors import require
from jaxrl_llm.models import Policy
from jaxrl_llm.parallel import dispatch_lock, hosts
from jaxrl_llm.types import Params
from jaxrl_llm.verifiers.reader import after_prompt, is_still_thinking
from jaxrl_llm.verifiers.reader.reasoning import OPEN

# HumanEval's, MBPP's, APPS's and LiveCodeBench's.
_ALIASES = {"tests": ("test", "test_list", "input_output", "public_test_cases")}


class Completion(NamedTuple):
    """One response as text, with the example that it answers. Rewards that run on the host score these."""

    example: Example
    text: str
    ids: list[int] | None = None
    group: int = 0
    """Its prompt's place in the batch."""
    prompt_end: str = ""
    """The last characters that the model saw before it, a chat template's among them."""

    @property
    def response(self) -> str:
        """The `text`, from which the verifiers can also tell if the prompt had opened the reasoning."""
        is_within = is_still_thinking(prefill_of(self.example.prompt))
        return after_prompt(OPEN if is_within else self.prompt_end, self.text)

    @property
    def prompt(self) -> str | Messages:
        """The example's prompt. It stays text even if an environment has made a chat of it."""
        source = self.example.source
        is_recast = source and isinstance(source.prompt, str) and not isinstance(self.example.prompt, str)
        return source.prompt if source and is_recast else self.example.prompt


@dataclass(frozen=True)
class Progress:
    """The step that is being scored, from 0, under the names of TRL's `trainer_state`."""

    global_step: int = 0
    max_steps: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """What a reward adds here is logged."""
    policy: tuple[Policy, Params] | None = None
    """With the weights that wrote the responses; None where a file is scored."""


@dataclass(frozen=True, eq=False)
class Hosted:
    score: Callable[[Sequence[Completion], Progress], Sequence[Any]]
    """Gives each completion a number, None, or a dictionary with `"reward"` and the `parts`."""
    parts: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    """Columns of the data."""
    rehearses: bool = False
    """Whether `check` scores an empty response, which shows up a missing tool or a bad setting."""
    together: bool = False
    """Whether it compares groups, so that one host must score the whole batch."""
    applies: Callable[[Example], bool] | None = None
    """The rows that it is run on. The others are unscored."""
    collective: bool = False
    """Whether it runs the policy, which spans the hosts. Each of them then scores all hosts' responses, in step."""
    vet: Callable[[Iterable[Example]], None] | None = None
    """Its own part of `check`, which is given the rows that it applies to."""
    asks_a_model: bool = False
    """Whether scoring loads weights or calls a server, so that a check before a run must leave it out."""
    needs_samples: bool = False
    """Whether it compares a group's responses with each other, so that made-up ones say nothing of it."""

    def check(self, name: str, examples: Sequence[Example]) -> None:
        missing, first = set(self.needs), None
        for example in filter(self.applies, examples):
            missing, first = {column for column in missing if _key(example, column) is None}, first or example
            if not missing and self.applies is None:
                break
        if first is not None:
            require(
                not missing,
                f"The reward '{name}' needs the argument '{min(missing, default='')}', but the data has only "
                f"{sorted(first.columns)} ({first.place}). Add or map that column, or use another reward.",
            )
            if self.vet:
                self.vet(filter(self.applies, examples))
            if self.rehearses:
                self.score([Completion(first, "")], Progress())

    def values(self, name: str, completions: Sequence[Completion], progress: Progress) -> dict[str, np.ndarray]:
        """The component and each of its parts in float32, with NaN for unscored."""
        keys = {name: "reward"} | {f"{name}/{part}": part for part in self.parts}
        values = {key: np.full(len(completions), np.nan, np.float32) for key in keys}
        chosen = [index for index, x in enumerate(completions) if self.applies is None or self.applies(x.example)]
        grades = self._grades([completions[index] for index in chosen], progress)
        for index, found in zip(chosen, grades, strict=True):
            grade = found if isinstance(found, Mapping) and "reward" in found else {"reward": found}
            for key, part in keys.items():
                value = grade.get(part)
                require(
                    value is None
                    or (hasattr(value, "__float__") and np.ndim(value) == 0 and not isinstance(value, str | complex)),
                    f"The reward '{name}' returned {value!r:.60}. Each value must be a number or None.",
                )
                values[key][index] = _as_float(value)
        for key, found in values.items():
            reject_infinite(key, found)
        return values

    def _grades(self, own: list[Completion], progress: Progress) -> Sequence[Any]:
        if self.collective and jax.process_count() == 1:
            dispatch_lock.take()
        if not (self.collective and progress.policy and jax.process_count() > 1):
            return self.score(own, progress) if own else ()
        with hosts.together("scoring"):  # A host on which an earlier component failed says so here.
            packed = base64.b64encode(pickle.dumps(own)).decode()
        shares = [pickle.loads(base64.b64decode(x)) for x in hosts.exchange(packed, "scoring")]
        everyones = sorted(((host, x) for host, share in enumerate(shares) for x in share), key=lambda x: x[1].group)
        grades = self.score([x for _, x in everyones], progress) if everyones else ()
        return [grade for (host, _), grade in zip(everyones, grades, strict=True) if host == jax.process_index()]


def cell(example: Example, column: str) -> Any:
    """A row's value, whatever the case of the column's name; None if it has none."""
    return None if (key := _key(example, column)) is None else example.columns[key]


def _key(example: Example, column: str) -> str | None:
    return column if column in example.columns else find_column(example.columns, (column, *_ALIASES.get(column, ())))


def _as_float(value: Any) -> np.float32:
    """NaN for None, and infinity for a number that is too large."""
    try:
        with np.errstate(over="ignore"):
            return np.float32(np.nan if value is None else float(value))
    except OverflowError:
        return np.float32(np.inf)


def reject_infinite(name: str, values: np.ndarray) -> None:
    require(
        not np.isinf(values).any(),
        f"The reward '{name}' returned infinity, or a number too large for float32. "
        "Return a finite number, or NaN for unscored.",
    )
