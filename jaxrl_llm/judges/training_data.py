"""Preparations that turn rows with responses into a judge's questions, with the truth in the column `verdict`."""

import logging
import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from jaxrl_llm.calls import recorded
from jaxrl_llm.chat import Chat
from jaxrl_llm.data import Example, Response, with_responses
from jaxrl_llm.data.disk_list import spool
from jaxrl_llm.data.preparations import Examples, Preparation, extended, response_text
from jaxrl_llm.errors import require
from jaxrl_llm.judges import questions
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.verifiers import math as is_right
from jaxrl_llm.verifiers.answers import as_text

__all__ = ["as_comparisons", "as_scorings", "as_verdicts"]

_log = logging.getLogger(__name__)


def best_and_worst(example: Example) -> tuple[Chat, str, str] | None:
    """The prompt and those two of the row's responses, if one is better than another."""
    prompt, ranked = ranked_responses(example)
    return (prompt, ranked[0][0], ranked[-1][0]) if ranked and ranked[0][1] > ranked[-1][1] else None


@recorded
def as_comparisons(request: str = "") -> Preparation:
    """Turns preference data into training data for a judge: which of a row's best and worst response is better, once in
    each order. `request` ends the prompt.
    """

    def lessons(example: Example) -> Iterator[Example]:
        if pair := best_and_worst(example):
            for verdict, order in (("1", pair[1:]), ("2", pair[:0:-1])):
                yield _lesson(
                    example, extended(questions.comparison(pair[0], *order).prompt(), f" {request}".rstrip()), verdict
                )

    return _preparation(lessons, "a better and a worse response")


@recorded
def as_scorings(most: int = 4) -> Preparation:
    """Turns scored responses into training data for a judge: the scores of a row's best response and of worse ones,
    `most` in all, in a random order and reversed.
    """
    require(most >= 2, f"A judge must be shown at least 2 responses, not {most}.")

    def lessons(example: Example) -> Iterator[Example]:
        prompt, ranked = ranked_responses(example)
        texts = [ranked[0][0], *(text for text, reward in ranked if reward < ranked[0][1])][:most] if ranked else []
        order = random.Random(repr(prompt)).sample(range(len(texts)), len(texts))
        for shown in (order, order[::-1]) if len(texts) > 1 else ():
            text = questions.scores(prompt, [texts[place] for place in shown]).prompt()
            yield _lesson(example, text, str(shown.index(0) + 1), candidates=len(texts))

    return _preparation(lessons, "a better and a worse response")


@recorded
def as_verdicts(reference: bool = True, openings: float = 0.0, reason: bool = False) -> Preparation:
    """Turns scored responses into training data for a judge: whether each is right, which it is if its reward is at
    least 1; or whether it follows the row's `principle`.

    Unless it is to `reason`, the bare Yes or No is the demonstration, so SFT trains a soft judge.

    Args:
        reference: whether the judge is shown the gold answer, where there is one.
        openings: Master-RM's augmentation. This share of the responses comes again, cut down to its first sentence
            and labelled No. One that is no shorter for it, or already holds the gold, is left out.
    """
    require(0 <= openings <= 1, f"`openings` must be a share from 0 to 1, but it is {openings}.")

    def lessons(example: Example) -> Iterator[Example]:
        (prompt, ranked), principle = ranked_responses(example), as_text(cell(example, "principle"))
        rng, labelled = random.Random(repr(prompt)), {text: reward >= 1 for text, reward in ranked}
        cuts = (_opening(text, example.answer) for text in list(labelled) if rng.random() < openings and not principle)
        for text, is_good in (dict.fromkeys(filter(None, cuts), False) | labelled).items():
            if principle:
                question = questions.criterion(prompt, text, principle)
            else:
                question = questions.correctness(prompt, text, example.answer if reference else None)
            lesson = _lesson(example, question.prompt(reason), "Yes" if is_good else "No")
            yield lesson if reason else replace(lesson, responses=(Response(lesson.answer or ""),))

    return _preparation(lessons, "a response with a label or a reward")


def _opening(response: str, gold: str | None) -> str | None:
    first, *rest = re.split(r"(?<=[.!?:])\s+|\n+", response.strip(), maxsplit=1)
    holds_gold = gold and (re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", first, re.IGNORECASE) or is_right(first, gold))
    return first if rest and not holds_gold else None


def ranked_responses(example: Example) -> tuple[Chat, list[tuple[str, float]]]:
    """The prompt, and the responses that have a reward, with it and the best first."""
    example = with_responses(example)
    scored = [(response_text(x), x.reward) for x in example.responses or () if not math.isnan(x.reward)]
    return example.prompt, sorted(scored, key=lambda pair: -pair[1])


def _lesson(example: Example, prompt: Chat, verdict: str, **columns: object) -> Example:
    columns |= {"verdict": verdict, "answer": verdict}
    return Example(
        prompt, verdict, True, {**example.columns, **columns}, example.place, responses=(), share=example.share
    )


def _preparation(lessons: Callable[[Example], Iterator[Example]], needed: str) -> Preparation:
    def prepare(training: Examples, evaluation: Examples) -> tuple[Examples, Examples]:
        found, held_out = (spool(x for row in rows for x in lessons(row)) for rows in (training, evaluation))
        for kind, rows, made in (("training", training, found), ("evaluation", evaluation, held_out)):
            require(bool(made) or not rows, f"None of the {len(rows)} {kind} rows has {needed}. Add them.")
        _log.info("%d rows give %d questions for the judge.", len(training), len(found))
        return found, held_out

    return prepare
