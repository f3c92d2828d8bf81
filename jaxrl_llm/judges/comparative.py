"""Rewards for which a judge compares responses. A pair is always shown in both orders."""

import itertools
import random
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxrl_llm.chat import Chat
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.data.messages import is_conversation
from jaxrl_llm.errors import require
from jaxrl_llm.judges import contests, questions
from jaxrl_llm.judges.asking import Judge
from jaxrl_llm.judges.lifting import by_group, case_of, graded, judged, make_judge
from jaxrl_llm.rewards import Completion, Reward, text_of
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.verifiers.answers import as_text
from jaxrl_llm.verifiers.verdicts import HIGHEST_SCORE

_Groups: TypeAlias = list[tuple[Chat, list[str]]]


def judge_pair(
    column: str = "baseline",
    criterion: str = "",
    model: Judge | Named = None,
    name: str = "judge_pair",
    **settings: Any,
) -> Reward:
    """A judge's reward, from 0 to 1: whether the response beats the one in the row's `column`. If the two orders
    disagree it is 0.5.
    """

    def rival(example: Example) -> str | None:
        found = cell(example, column)
        return as_text(text_of(found) if is_conversation(found) else found)

    def score(judge: Judge, completions: Sequence[Completion]) -> list[Any]:
        rivals = [rival(x.example) for x in completions]
        pairs = [(*case_of(x), other) for x, other in zip(completions, rivals, strict=True) if other]
        found = iter(judge.preferences(pairs, criterion))
        return [graded(next(found)) if other else None for other in rivals]

    return judged(name, make_judge(model, settings), score, ["correct"], [column])


def judge_group(
    criterion: str = "", ranks: bool = False, model: Judge | Named = None, name: str = "judge_group", **settings: Any
) -> Reward:
    """A judge's reward, from 0 to 1: it reads a whole group, and scores each response as DeepSeek-GRM does, or `ranks`
    them.
    """
    own = make_judge(model, settings)
    require(not own.soft, "A verdict on a whole group is a list, so it cannot be soft.")

    def score(judge: Judge, groups: _Groups) -> list[Any]:
        if ranks:
            return [own and [1 - x / (len(own) - 1) for x in own] for own in judge.rankings(groups, criterion)]
        return [own and [(x - 1) / (HIGHEST_SCORE - 1) for x in own] for own in judge.scores(groups, criterion)]

    return judged(name, own, by_group(score))


def tournament(criterion: str = "", model: Judge | Named = None, name: str = "tournament", **settings: Any) -> Reward:
    """ArenaRL's reward: a judged `knockout` of 2 (G - 1) matches in each group. The anchor is the group's last
    response: the greedy one, if it has one.

    A side's points are the sum of its scores from 1 to 10 in both orders, or for a soft judge its chance of winning.
    """

    def points(judge: Judge, pairs: list[tuple[Chat, str, str]]) -> list[contests.Result]:
        if judge.soft:
            return [None if x is None else (x, 1 - x) for x in judge.preferences(pairs, criterion)]
        found = judge.answers(
            [questions.scores(x, order, criterion) for x, a, b in pairs for order in ((a, b), (b, a))]
        )
        return [(x[0] + y[1], x[1] + y[0]) if x and y else None for x, y in zip(found[::2], found[1::2], strict=True)]

    def score(judge: Judge, groups: _Groups) -> list[Any]:
        sizes = [len(responses) for _, responses in groups]
        return contests.knockout(sizes, lambda matches: points(judge, _pairs(groups, matches)))

    return judged(name, make_judge(model, settings), by_group(score))


def against_random(
    criterion: str = "", model: Judge | Named = None, name: str = "against_random", **settings: Any
) -> Reward:
    """BRPO's reward: 1 for beating a response that is drawn from the group, and else -1. The drawn one gets 0."""

    def score(judge: Judge, groups: _Groups) -> list[Any]:
        drawn = [own.index(random.Random(repr((x, sorted(own)))).choice(sorted(own))) for x, own in groups]
        matches = [(g, n, drawn[g]) for g, (_, own) in enumerate(groups) for n in range(len(own)) if n != drawn[g]]
        found: list[list[float | None]] = [[None] * len(own) for _, own in groups]
        for (group, one, other), chance in zip(
            matches, judge.preferences(_pairs(groups, matches), criterion), strict=True
        ):
            if chance is not None:
                found[group][one], found[group][other] = 1.0 if chance > 0.5 else -1.0, 0.0
        return found

    return judged(name, make_judge(model, settings), by_group(score))


def all_pairs(criterion: str = "", model: Judge | Named = None, name: str = "all_pairs", **settings: Any) -> Reward:
    """Think-RM's reward: the `pairwise_advantages` from G (G - 1) / 2 judged matches in a group. A lead is twice the
    preference, less 1.
    """

    def score(judge: Judge, groups: _Groups) -> list[Any]:
        matches = [(g, *x) for g, (_, own) in enumerate(groups) for x in itertools.combinations(range(len(own)), 2)]
        leads = [np.full((len(own), len(own)), np.nan) for _, own in groups]
        for (group, one, other), chance in zip(
            matches, judge.preferences(_pairs(groups, matches), criterion), strict=True
        ):
            if chance is not None:
                leads[group][one, other], leads[group][other, one] = 2 * chance - 1, 1 - 2 * chance
        return [contests.pairwise_advantages(own).tolist() for own in leads]

    return judged(name, make_judge(model, settings), by_group(score))


def _pairs(groups: _Groups, matches: Sequence[tuple[int, int, int]]) -> list[tuple[Chat, str, str]]:
    return [(groups[group][0], groups[group][1][one], groups[group][1][other]) for group, one, other in matches]
