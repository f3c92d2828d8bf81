"""Reading a judge's verdict, and checking it where the truth is known. A reader gives None if there is no verdict."""

import re
from collections.abc import Iterable
from typing import Any

from jaxrl_llm.verifiers.answers import Grade
from jaxrl_llm.verifiers.reader import after_thinking, last_tagged

YES_OR_NO = {"Yes": 1.0, "No": 0.0}
HIGHEST_SCORE = 10


def verdict_words(reply: str) -> list[str]:
    """In lower case, those of the last `<verdict>` block after the reasoning, or else of all that follows it."""
    text = after_thinking(reply)
    tagged = last_tagged(text, "verdict")
    pieces = re.split(r"[\s,;]+", text if tagged is None else tagged)
    return [word for piece in pieces if (word := piece.lstrip("*`'\"[").rstrip("*`'\"].!").casefold())]


def read_choice(reply: str, choices: Iterable[str]) -> str | None:
    """The one of `choices` that is the whole verdict."""
    words = verdict_words(reply)
    return next((choice for choice in choices if choice.casefold().split() == words), None)


def read_marks(reply: str, count: int) -> list[float] | None:
    """Exactly `count` times Yes or No, as 1 and 0."""
    words = verdict_words(reply)
    return [float(word == "yes") for word in words] if len(words) == count and {*words} <= {"yes", "no"} else None


def read_scores(reply: str, count: int, highest: int = HIGHEST_SCORE) -> list[float] | None:
    """Exactly `count` whole numbers from 1 to `highest`."""
    words, allowed = verdict_words(reply), {str(number) for number in range(1, highest + 1)}
    return [float(word) for word in words] if len(words) == count and {*words} <= allowed else None


def read_ranking(reply: str, count: int) -> list[float] | None:
    """From the numbers 1 to `count`, each once and the best first: each candidate's rank, where 0 is the best."""
    order = read_scores(reply, count, count)
    return [float(order.index(n + 1)) for n in range(count)] if order and len({*order}) == count else None


def right_verdict(completion: str, verdict: Any) -> float | None:
    """1 if the response's verdict is the row's `verdict`, and else 0, as when it has none."""
    return None if verdict is None else float(read_choice(completion, [str(verdict)]) is not None)


def best_scored(completion: str, verdict: Any, candidates: Any) -> Grade:
    """DeepSeek-GRM's: 1 if the response scores all the `candidates` and number `verdict` alone highest; else -1."""
    if verdict is None or candidates is None:
        return None
    scores = read_scores(completion, int(candidates)) or []
    is_right = [place for place, score in enumerate(scores, 1) if score == max(scores)] == [int(verdict)]
    return {"reward": 1.0 if is_right else -1.0, "correct": float(is_right)}
