"""From a way of asking a judge to a reward."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxrl_llm import chat
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.errors import UserError, unknown
from jaxrl_llm.judges.asking import Judge
from jaxrl_llm.rewards.base import Reward, hosted
from jaxrl_llm.rewards.hosted import Completion, Hosted, Progress
from jaxrl_llm.verifiers.reader import after_thinking


def make_judge(model: Judge | Named, settings: Mapping[str, Any]) -> Judge:
    known = [field.name for field in dataclasses.fields(Judge)]
    for key in settings.keys() - known:
        raise unknown("setting of a judge:", key, [*known, "name"])
    if not isinstance(model, Judge):
        return Judge(model, **settings)
    if settings:
        raise UserError(f"Give '{min(settings)}' to the Judge itself.")
    return model


def judged(
    name: str,
    judge: Judge,
    score: Callable[[Judge, Sequence[Completion]], Sequence[Any]],
    parts: Sequence[str] = (),
    needs: Sequence[str] = (),
    read: Callable[[Example], object] | None = None,
) -> Reward:
    """The host reward `score(judge, completions)`, in which `chat.POLICY` has become the policy of that step.

    Args:
        read: what `score` reads a row with. It is tried on every row before a run.
    """
    is_policy = chat.POLICY in judge.models

    def run(completions: Sequence[Completion], progress: Progress) -> Sequence[Any]:
        return score(
            judge.with_policy(chat.Loaded(*progress.policy, is_shared=True)) if progress.policy else judge, completions
        )

    def vet(examples: Iterable[Example]) -> None:
        for example in examples if read else ():
            read(example)  # type: ignore[misc]
        for model in judge.models:
            model.check()

    return hosted(name, Hosted(run, tuple(parts), tuple(needs), collective=is_policy, vet=vet, asks_a_model=True))


def case_of(completion: Completion) -> tuple[chat.Chat, str]:
    """The prompt, without what an environment added to it, and the response, without its reasoning."""
    return (completion.example.source or completion.example).prompt, after_thinking(completion.response).strip()


def by_group(
    score: Callable[[Judge, list[tuple[chat.Chat, list[str]]]], Sequence[Sequence[float | None] | None]],
) -> Callable[[Judge, Sequence[Completion]], list[float | None]]:
    """For `score(judge, groups)`, where a group is (prompt, responses). A response that has no rival is unscored."""

    def run(judge: Judge, completions: Sequence[Completion]) -> list[float | None]:
        members, found = collections.defaultdict(list), dict[int, float | None]()
        for place, completion in enumerate(completions):
            members[completion.group].append(place)
        contested, cases = [own for own in members.values() if len(own) > 1], list(map(case_of, completions))
        groups = [(cases[own[0]][0], [cases[place][1] for place in own]) for own in contested]
        for own, values in zip(contested, score(judge, groups), strict=True):
            found |= {} if values is None else dict(zip(own, values, strict=True))
        return [found.get(place) for place in range(len(completions))]

    return run


def graded(value: float | None) -> dict[str, float] | None:
    """A verdict from 0 to 1 counts as right if it is nearer 1."""
    return None if value is None else {"reward": value, "correct": float(value > 0.5)}
