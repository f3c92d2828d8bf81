"""Rewards for agreeing with other samples, which need no gold answer."""

import collections
from collections.abc import Callable, Sequence

from jaxrl_llm.rewards.base import Reward, hosted
from jaxrl_llm.rewards.hosted import Completion, Hosted, Progress
from jaxrl_llm.verifiers.maths import check_math_verify, equals
from jaxrl_llm.verifiers.reader import final_answer


def majority_vote() -> Reward:
    """Host: 1 if the final answer equals its group's most frequent one, as in MM-UPT. Ties go to the first.

    A response with no answer neither votes nor scores.
    """
    return hosted(
        "majority_vote",
        Hosted(_agreement(lambda group: group), needs_samples=True, vet=lambda rows: check_math_verify()),
    )


def cross_vote() -> Reward:
    """Host: Co-Reward's. Groups come in pairs, a question and its rewrite, and each is held to the other's majority."""
    score = _agreement(lambda group: group ^ 1)
    return hosted("cross_vote", Hosted(score, together=True, vet=lambda rows: check_math_verify()))


def _agreement(voters: Callable[[int], int]) -> Callable[[Sequence[Completion], Progress], list[float | None]]:
    def score(completions: Sequence[Completion], progress: Progress) -> list[float | None]:
        answers, votes = [final_answer(x.response) for x in completions], collections.defaultdict[int, list[str]](list)
        for x, answer in zip(completions, answers, strict=True):
            votes[x.group] += [answer] * bool(answer)
        labels = {group: max(found, key=found.count, default="") for group, found in votes.items()}
        return [
            None
            if (label := labels.get(voters(x.group))) is None
            else float(bool(label) and (answer == label or bool(equals(answer, label))))
            for x, answer in zip(completions, answers, strict=True)
        ]

    return score
