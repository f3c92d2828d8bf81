"""Trying a reward on right and wrong answers to a few rows, before a model has written anything."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data import Example, Formatting, Tokenizer
from jaxrl_llm.data.chat import after_header
from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards import Completion, Reward
from jaxrl_llm.rewards.hosted import Progress, cell
from jaxrl_llm.types import Score
from jaxrl_llm.verifiers.answers import as_text, structured

ROWS = 3

_REASONING = "<think>\nI will work it out.\n</think>\n\n"
_WRONG = "I do not know"


class Scored(NamedTuple):
    response: str
    reward: float
    outcome: float
    """At least 1 if evaluation would count it as right. Both are NaN for unscored."""


class Rehearsal(NamedTuple):
    """The best rewarded way to write a row's gold, and the same for a wrong answer."""

    example: Example
    right: Scored
    wrong: Scored
    counts_as_right: bool
    """Whether any of the ways to write the gold does."""


def left_out(reward: Reward) -> list[str]:
    """The components that cannot be tried, since they read tokens, ask a model or compare the responses of a group."""
    on_text = {**reward.text_versions, **reward.on_host}
    return [
        name
        for name in (*reward.on_device, *reward.on_host)
        if name not in on_text or on_text[name].asks_a_model or on_text[name].together or on_text[name].needs_samples
    ]


def rehearse(
    reward: Reward, examples: Sequence[Example], tokenizer: Tokenizer, formatting: Formatting
) -> list[Rehearsal]:
    """Scores a few rows, from all over the data. Empty if they have no gold, or if the outcome cannot be tried."""
    places = sorted({place * len(examples) // ROWS for place in range(ROWS)})
    rows = [row for row in map(examples.__getitem__, places) if _answers(row)]
    skipped = left_out(reward)
    if not rows or _outcome_needs(reward, skipped):
        return []
    completions, sides = [], []
    for group, row in enumerate(rows):
        end = tokenizer.decode_end(tokenizer.encode(formatting.prompt(row, tokenizer)))
        for is_right, answers in ((True, _answers(row)), (False, [_wrong(row)])):
            for text in dict.fromkeys(after_header(end, form) for answer in answers for form in _forms(answer)):
                ids = tokenizer.vocabulary.encode(text, add_special=False)
                completions.append(Completion(row, text, ids, group, end))
                sides.append((group, is_right))
    scored = _score(reward, completions, skipped)

    def among(side: tuple[int, bool]) -> list[Scored]:
        return [x for x, own in zip(scored, sides, strict=True) if own == side]

    def best(side: tuple[int, bool]) -> Scored:
        return max(among(side), key=lambda x: np.nan_to_num(x.reward, nan=-np.inf))

    return [
        Rehearsal(row, best((n, True)), best((n, False)), any(x.outcome >= 1 for x in among((n, True))))
        for n, row in enumerate(rows)
    ]


def problems(rehearsals: Sequence[Rehearsal], counts: bool = True) -> Iterator[str]:
    """What is wrong on all of the rows that were tried. `counts` says whether accuracy is measured by this reward."""

    def on_all(condition: Callable[[Rehearsal], bool]) -> bool:
        return bool(rehearsals) and all(map(condition, rehearsals))

    tried = f"on each of the {len(rehearsals)} rows that were tried"
    if on_all(lambda x: not x.right.reward > 0 and not x.right.reward > x.wrong.reward):
        advice = hint(rehearsals[0].example)
        yield f"The gold answer earns nothing {tried}. Check the reward and the data's columns.{advice}"
    elif on_all(lambda x: x.wrong.reward >= x.right.reward):
        yield f"A wrong answer earns as much as the gold {tried}, so training will not make answers right."
    elif counts and on_all(lambda x: not x.counts_as_right):
        yield (
            f"No response could count as right {tried}, so accuracy will stay at 0. It counts those to which the "
            "reward's first term gives 1 or more. Put the check of the answer first, or set eval_reward."
        )
    elif counts and on_all(lambda x: x.wrong.outcome >= 1):
        yield (
            f"A wrong answer counts as right {tried}, so accuracy says nothing. It counts the responses to which the "
            "reward's first term gives 1 or more. Put the check of the answer first, or set eval_reward."
        )


def hint(example: Example) -> str:
    """What a reward that fails on this row may have expected."""
    if isinstance(example.raw_answer, str) and as_text(example.raw_answer) != example.answer:
        return (
            f" A reward's `answer` is only the final answer, such as {example.answer!r:.40}. For the column as the "
            "file has it, take the argument `raw_answer`."
        )
    return ""


def _answers(row: Example) -> list[str]:
    """Texts that are right for the row: its gold, or one of the gold's spellings, and its worked solution."""
    listed = structured(row.answer)
    spellings = listed.get("target", listed.get("text")) if isinstance(listed, dict) else listed
    first = [str(spellings[0])] if isinstance(spellings, list) and spellings and isinstance(spellings[0], str) else []
    choices = cell(row, "choices")
    is_index = choices is not None and row.answer is not None and re.fullmatch(r"\d", row.answer)
    letter = [chr(ord("A") + int(row.answer or 0))] if is_index else []
    return list(dict.fromkeys(filter(None, [row.answer, *first, *letter, row.solution])))


def _wrong(row: Example) -> str:
    """A number that is not the gold, if that is a number; or else words that answer nothing."""
    return f"{int(row.answer) + 7919}" if row.answer and re.fullmatch(r"-?\d{1,30}", row.answer) else _WRONG


def _forms(answer: str) -> list[str]:
    """The usual ways to give an answer, since a reward may want any one of them."""
    if "\n" in answer:
        return [answer, _REASONING + answer, f"{_REASONING}<answer>{answer}</answer>"]
    forms = [answer, f"\\boxed{{{answer}}}", f"The answer is {answer}.\n#### {answer}"]
    forms += [f"{_REASONING}<answer>{answer}</answer>", f"{_REASONING}\\boxed{{{answer}}}"]
    if isinstance(calls := structured(answer), list | dict):
        listed = calls if isinstance(calls, list) else [calls]
        forms.append(_REASONING + "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in listed))
    return forms


def _outcome_needs(reward: Reward, names: Sequence[str]) -> bool:
    """Whether the outcome is unscored without these components."""
    components = {name: Score.of(np.zeros((1, 1), np.float32)) for name in reward.names}
    missing = Score.of(np.full((1, 1), np.nan, np.float32))
    without = {name: missing for name in components if name in names or name.rpartition("/")[0] in names}
    return not reward.outcome(components | without).valid.all()


def _score(reward: Reward, completions: Sequence[Completion], skipped: Sequence[str]) -> list[Scored]:
    """The `skipped` components count as 0."""
    values = dict.fromkeys(reward.names, np.zeros(len(completions), np.float32))
    with _quiet():
        for name, component in {**reward.text_versions, **reward.on_host}.items():
            if name not in skipped:
                try:
                    values |= component.values(name, completions, Progress())
                except UserError as error:
                    raise UserError(f"{error}{hint(completions[0].example)}") from error
    components = {name: Score.of(value[:, None]) for name, value in values.items()}
    totals = (reward.combine(components), reward.outcome(components))
    numbers = (
        np.broadcast_to(np.where(x.valid, x.value, np.nan), (len(completions), 1))[:, 0].tolist() for x in totals
    )
    return [Scored(x.text, *both) for x, *both in zip(completions, *numbers, strict=True)]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A verifier's warnings about made-up responses would mislead."""
    logger = logging.getLogger("jaxrl_llm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
