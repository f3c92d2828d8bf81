"""An environment in which the policy keeps a bank of memories while it reads."""

import itertools
import re
from collections.abc import Sequence

from jaxrl_llm.data import Example
from jaxrl_llm.errors import require
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.rollout import Environment, Feedback
from jaxrl_llm.verifiers.answers import structured

_RULES = (
    "Keep what may be asked later. Write any of <add>text</add>, <update>number: text</update> and "
    "<delete>number</delete>, or nothing to leave your memories as they are."
)


class MemoryBank(Environment):
    """Memory-R1's environment: shows a row's `documents` in up to `parts` turns, each time with the memories that the
    policy has stored so far.
    """

    def __init__(self, parts: int = 5) -> None:
        require(parts >= 1, f"The documents need at least 1 part, not {parts}.")
        self._parts = parts

    def reset(self, example: Example) -> str:
        documents = structured(cell(example, "documents"))
        require(
            isinstance(documents, list) and bool(documents), f"{example.place}: give a list of 'documents' to read."
        )
        size = -(-len(documents) // self._parts)
        self._unread = ["\n".join(map(str, documents[n : n + size])) for n in range(0, len(documents), size)]
        self._turns: list[str] = []
        return f"{_RULES}\nRead:\n{self._unread.pop(0)}"

    def step(self, message: dict[str, str]) -> Feedback:
        self._turns.append(message["content"])
        if not self._unread:
            return Feedback(done=True)
        listed = "".join(f"{number}: {text}\n" for number, text in entries(self._turns).items())
        return Feedback(f"\nMemories:\n{listed}Read:\n{self._unread.pop(0)}\n")


def entries(turns: Sequence[str]) -> dict[str, str]:
    """The memories after these turns, by number from 1. An operation on a number that is not there does nothing."""
    bank, numbers = dict[str, str](), map(str, itertools.count(1))
    for operation, text in (x for turn in turns for x in re.findall(r"<(add|update|delete)>([^<]*)</\1>", turn)):
        number, _, rest = (" ".join(part.split()) for part in text.partition(":"))
        if operation == "add" and text.strip():
            bank[next(numbers)] = " ".join(text.split())
        elif operation == "update" and number in bank and rest:
            bank[number] = rest
        elif operation == "delete":
            bank.pop(number, None)
    return bank
