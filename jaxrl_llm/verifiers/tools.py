"""Tool calls, compared with the gold ones."""

import collections
from collections.abc import Iterable
from typing import Any

from jaxrl_llm.verifiers.answers import Grade, structured
from jaxrl_llm.verifiers.reader import after_thinking, has_blocks, tool_calls_in

Call = tuple[str, dict[str, Any]]


def tool_calls(completion: str, answer: Any) -> Grade:
    """ToolRL: format + 6 u / u_max - 3, where u sums the overlap in names, in each call's keys, and its equal values.

    Calls are JSON objects with `name` and `parameters` or `arguments`, inside `<tool_call>` blocks. The gold is such a
    text, or a list of calls. Calls that cannot be read get -3, and if the gold has none only the format counts.
    """
    listed = structured(answer)
    gold = _read(listed) if isinstance(listed, str) else _calls(listed if isinstance(listed, list) else [listed])
    if answer is None or gold is None:
        return None
    said, tags = _read(after_thinking(completion)), ["think", *["tool_call"] * bool(gold)]
    tags += ["response"] * (not gold or "<response>" in str(answer))
    form = float(has_blocks(completion, *tags) and (bool(gold) or said == []))
    share = 0.0 if said is None else _overlap(said, gold) / (1 + sum(1 + len(values) for _, values in gold))
    return {"reward": form + (6 * share - 3 if gold else 0), "correct": float(share == 1), "format": form}


def _overlap(said: list[Call], gold: list[Call]) -> float:
    total, unused = _jaccard((name for name, _ in said), (name for name, _ in gold)), list(said)
    for name, expected in gold:
        scores = {
            index: _jaccard(given, expected) + sum(key in given and _same(given[key], x) for key, x in expected.items())
            for index, (other, given) in enumerate(unused)
            if other == name
        }
        if scores:
            total += max(scores.values())
            del unused[max(scores, key=scores.__getitem__)]
    return total


def _same(first: Any, second: Any) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def _jaccard(first: Iterable[str], second: Iterable[str]) -> float:
    a, b = collections.Counter(list(first)), collections.Counter(list(second))
    return (a & b).total() / (a | b).total() if a or b else 1.0


def _read(text: str) -> list[Call] | None:
    blocks = tool_calls_in(text)
    if not all(block.is_closed and block.values is not None for block in blocks):
        return None
    return _calls([value for block in blocks for value in block.values or ()])


def _calls(values: list[Any]) -> list[Call] | None:
    calls = []
    for value in values:
        call = value.get("function", value) if isinstance(value, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return None
        given = structured(call.get("parameters") or call.get("arguments") or {})
        if not isinstance(given, dict):
            return None
        calls.append((call["name"], {key: x for key, x in given.items() if x is not None}))  # Parquet pads with nulls.
    return calls
