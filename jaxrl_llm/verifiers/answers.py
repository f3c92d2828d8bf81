"""The gold answer in a row. `reader` finds the answer in a response."""

import json
import math
import re
from decimal import Decimal
from typing import Any, TypeAlias

from jaxrl_llm.verifiers.reader.boxes import last_box

Grade: TypeAlias = dict[str, float] | None
"""A verifier's `"reward"`, whether the response is `"correct"`, and any other parts by name. None is unscored."""

_STATED_GOLD = re.compile(r"(?:^####|\nA:|The answer is:)[ \t]*(\S[^\n]*)\Z", re.MULTILINE)
_LONGEST_GOLD = 2000


def as_text(value: Any) -> str | None:
    """A gold answer as text; None if it is missing or blank. Zero is an answer, and a whole number has no ".0"."""
    if isinstance(value, float):
        return format(Decimal(repr(float(value))), "f").removesuffix(".0") if math.isfinite(value) else None
    if value is None or isinstance(value, str):
        return (value or "").strip() or None
    return json.dumps(value, ensure_ascii=False, default=str)


def final_gold(answer: Any) -> Any:
    """Of a worked solution, what follows a last "####", "A:" or "The answer is:", or its last box. Else all of it."""
    if not isinstance(answer, str):
        return answer
    text = answer.rstrip()
    if stated := _STATED_GOLD.search(text, max(len(text) - _LONGEST_GOLD, 0)):
        is_grouped = re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", stated[1])
        return stated[1].replace(",", "") if is_grouped else stated[1]
    return last_box(text) or answer


def structured(value: Any) -> Any:
    """Text that is JSON, as a table's cell may be, as its value. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    except (ValueError, RecursionError):
        return value


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"(?<![\w.])-?\d{1,15}(?:\.\d{1,15})?(?!\d)", text, re.ASCII)]
