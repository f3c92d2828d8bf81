"""Rewards from functions in TRL's form: `f(prompts, completions, **columns) -> list of float or None`."""

import inspect
import logging
import math
import random
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jaxrl_llm.errors import require
from jaxrl_llm.importing import import_object
from jaxrl_llm.rewards.base import Reward, hosted, name_of
from jaxrl_llm.rewards.hosted import Completion, Hosted, Progress, cell
from jaxrl_llm.verifiers.batched import Reply, invoke
from jaxrl_llm.workers import Failure, WorkerPool, in_parallel

HostFunction: TypeAlias = Callable[..., Any]

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "raw_answer", "trainer_state", "log_metric", "log_extra")
_FAILURES_TO_GIVE_UP = 8
_log = logging.getLogger(__name__)


def host(function: HostFunction, name: str | None = None) -> Reward:
    """A reward from a Python function of a whole batch, in TRL's form. It is called in this process, once a step.

    Closures and a notebook's functions work.

    Args:
        function: `function(prompts, completions, **columns)` gives a number or None for each completion.
        name: what it is logged as; by default the function's name.

    Example:
        >>> def short(completions, **columns):
        ...     return [float(len(jrl.rewards.text_of(x)) < 20) for x in completions]
        >>> (example,) = jrl.data.to_examples([{"question": "What is 2 + 3?", "answer": "5"}])
        >>> said = jrl.rewards.Completion(example, "It is 5.")
        >>> jrl.rewards.host(short).of_text([said])["reward"].tolist()
        [1.0]
    """
    key = name or name_of(function)

    def score(completions: Sequence[Completion], progress: Progress) -> list[Any]:
        return _logged(invoke(key, function, _arguments(function, completions, progress)), progress)

    return hosted(key, Hosted(score, needs=_needs(function)))


def own(reference: str, name: str | None = None, timeout_s: float = 300.0) -> Reward:
    """The reward that `module:name` or `file.py:name` refers to: a `Reward`, or a function, which then runs in a worker
    process.

    If that dies or overruns it is replaced, and the completions are tried one by one. Those on which it fails again
    are unscored; after 8 failures and no success, so are the rest. With `timeout_s=0` there is no worker.
    """
    function, key = import_object(reference), name or reference.rpartition(":")[2]
    if isinstance(function, Reward):
        return function
    require(callable(function), f"The reward '{reference}' is a {type(function).__name__}, not a function or a Reward.")
    require(0 <= timeout_s < math.inf, f"A reward's time limit must be 0 or more, but it is {timeout_s}.")
    if not timeout_s:
        return host(function, key)
    pool = WorkerPool("jaxrl_llm.verifiers.batched:served", (key, reference), timeout_s)

    def score(completions: Sequence[Completion], progress: Progress) -> list[Any]:
        if not isinstance(reply := pool(_arguments(function, completions, progress)), Failure):
            return _logged(reply, progress)
        _log.warning("The worker for the reward '%s' %s. Trying the responses one by one.", key, reply.value)
        values, failed = dict[int, Any](), list[int]()

        def alone(index: int) -> None:
            if values or len(failed) < _FAILURES_TO_GIVE_UP:
                reply = pool(_arguments(function, completions[index : index + 1], progress))
                failed.append(index) if isinstance(reply, Failure) else values.update({index: reply[0][0]})

        in_parallel(alone, random.Random(0).sample(range(len(completions)), len(completions)))
        if failed:
            place = completions[min(failed)].example.place
            _log.warning("%d responses are unscored; the first is to %s.", len(completions) - len(values), place)
        return [values.get(index) for index in range(len(completions))]

    return hosted(key, Hosted(score, needs=_needs(function)))


def text_of(completion: str | list[dict[str, Any]]) -> str:
    """The text of a completion as a TRL reward function receives it: a string, or a list of messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _arguments(function: HostFunction, completions: Sequence[Completion], progress: Progress) -> dict[str, Any]:
    """A row that lacks a column gives None for it."""
    columns = {key for x in completions for key in x.example.columns}
    columns |= {key.strip().lower() for key in columns}.union(_needs(function))
    arguments: dict[str, Any] = {key: [cell(x.example, key) for x in completions] for key in columns}
    arguments["prompts"] = [x.prompt for x in completions]
    arguments.setdefault("raw_answer", [x.example.raw_answer for x in completions])
    arguments["completion_ids"] = None if completions[0].ids is None else [x.ids for x in completions]
    arguments["completions"] = [
        x.response if isinstance(x.prompt, str) else [{"role": "assistant", "content": x.response}] for x in completions
    ]
    arguments["trainer_state"] = types.SimpleNamespace(global_step=progress.global_step, max_steps=progress.max_steps)
    return arguments


def _needs(function: HostFunction) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    named = (p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return tuple(p.name for p in named if p.name not in _ALWAYS_GIVEN)


def _logged(reply: Reply, progress: Progress) -> list[Any]:
    progress.metrics.update({f"reward/logged/{name}": value for name, value in reply[1].items()})
    return reply[0]
