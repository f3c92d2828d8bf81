"""Whether a response's final answer is mathematically the gold."""

import functools
import importlib.util
import logging
import re
from typing import Any

from jaxrl_llm.errors import require
from jaxrl_llm.verifiers import quantities
from jaxrl_llm.verifiers.answers import as_text, final_gold, structured
from jaxrl_llm.verifiers.numbers import final_number, whole_number
from jaxrl_llm.verifiers.reader import final_answer, is_still_thinking
from jaxrl_llm.verifiers.reader.final_answers import LONGEST_ANSWER
from jaxrl_llm.workers import Failure, WorkerPool

_NO_GOLDS = ("notfound", "proof")  # NuminaMath's marks for a problem that has no final answer.
_BASE = re.compile(r"(\w+?)(?:_\{?(\d+)\}?)?")
_log = logging.getLogger(__name__)


def math(completion: str, answer: Any, *, timeout_s: float = 5.0, strict_percent: bool = False) -> float | None:
    """1 if the final answer equals the gold, else 0; unscored if the gold cannot be read.

    The final answer is the last `\\boxed{}` with its neighbours; or else what follows the last "####", "Answer:" or
    "the answer is"; or else the last number, or the formula that holds it. Two different candidates equal neither.
    Only an `<answer>` block counts if there is one, and reasoning never does. Numbers are compared exactly.

    A unit on one side only is ignored, and two different ones are wrong. Formulas go to math-verify
    in a worker process, and score 0 if that takes over `timeout_s`.

    Args:
        strict_percent: 35% always matches 0.35. Unless this is set it also matches 35.
    """
    require(timeout_s > 0, f"timeout_s must be above 0, but it is {timeout_s}.")
    check_math_verify()  # Even if this answer is a plain number, so that a run fails at its start and not hours in.
    listed = None if isinstance(answer, str) else structured(answer)
    gold = as_text(final_gold(listed[0] if isinstance(listed, list) and len(listed) == 1 else answer))
    return equals(final_answer(completion), gold or "", timeout_s, strict_percent)


def equals(said: str, gold: str, timeout_s: float = 5.0, strict_percent: bool = False) -> float | None:
    if (
        not gold
        or gold in _NO_GOLDS
        or len(gold) > LONGEST_ANSWER
        or len(re.findall(r"(?<!\\)\{", gold)) != len(re.findall(r"(?<!\\)\}", gold))
    ):
        return None
    found, expected = quantities.read(said), quantities.read(gold)
    if not expected.text:
        return None
    if not found.text or (found.unit and expected.unit and found.unit != expected.unit):
        return 0.0
    if "=" not in expected.text and _is_unsolved(found.text):
        return 0.0
    if (found.unit == "%") != (expected.unit == "%"):
        percent, other = (found, expected) if found.unit == "%" else (expected, found)
        if percent.value is not None and percent.value / 100 == other.value:
            return 1.0
        if strict_percent:
            return 0.0
    if found.value is not None and expected.value is not None:
        return float(found.value == expected.value)
    if expected.value is not None and re.search(r"\\(?:text|mbox)", found.text):
        return 0.0  # These words are no unit, and math-verify would drop them.
    texts = found.text.replace(" ", ""), expected.text.replace(" ", "")
    words = quantities.words_of(found.text), quantities.words_of(expected.text)
    if texts[0] == texts[1] or words[1] or (words[0] and expected.value is not None):
        return float(texts[0] == texts[1] or words[0] == words[1] or texts[0].casefold() == words[1])
    if re.fullmatch(r"\d+:\d\d", texts[1]) and re.fullmatch(r"\d+:\d\d", texts[0]) and texts[1][-2] == "0":
        return float(texts[0].lstrip("0") == texts[1].lstrip("0"))  # A time of day, and no ratio.
    if all(bases := [_BASE.fullmatch(text) for text in texts]) and texts[1][0].isdigit() and "_" in texts[1]:
        return float(bases[0][1] == bases[1][1] and bases[0][2] in (None, bases[1][2]))  # type: ignore[index]
    reply = _pool(timeout_s)(
        tuple(x.text if x.value is None or "." in x.text else str(x.value) for x in (found, expected))
    )
    if reply is Failure.DIED:
        _log.warning("A worker of the math reward died on %.60r. That response is unscored.", said)
    return {Failure.TIMED_OUT: 0.0, Failure.DIED: None}.get(reply, reply)


def last_number(completion: str, answer: Any) -> float | None:
    """1 if the text's last number is the gold and its reasoning has ended. Unscored if the gold is not one number."""
    gold = whole_number(as_text(answer) or "")
    return None if gold is None else float(final_number(completion) == gold and not is_still_thinking(completion))


def _is_unsolved(answer: str) -> bool:
    """Whether it is an equation with variables within a sum, a power or a multiple on the side before the last."""
    *before, _ = re.sub(r"\\[A-Za-z]+|_\{[^{}]*\}|(?<=[A-Za-z])\([^()]*\)", "", answer).split("=")
    return bool(before and re.search("[A-Za-z]", before[-1]) and re.search(r"[+^]|\w ?-|\d ?[A-Za-z]", before[-1]))


@functools.cache
def check_math_verify() -> None:
    """Raises if math-verify is not installed. Only the worker processes import it."""
    require(
        importlib.util.find_spec("math_verify") is not None,
        "Comparing formulas needs the package `math-verify`. Run: pip install math-verify. "
        "If all answers are plain numbers, reward=last_number does without it.",
    )


@functools.cache
def _pool(timeout_s: float) -> WorkerPool:
    check_math_verify()
    return WorkerPool("jaxrl_llm.verifiers.symbolic:comparer", (), timeout_s)
