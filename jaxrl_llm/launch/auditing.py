"""Auditing a reward on a file's rows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrl_llm.data import Example, Response, read_examples, with_responses
from jaxrl_llm.errors import require
from jaxrl_llm.evaluate.audit import audit
from jaxrl_llm.launch.reward_config import reward_maker


def audit_file(
    text: str,
    path: str | Path,
    columns: str = "",
    rows: int = 100,
    tolerance: float = 0.05,
    timeout_s: float = 300.0,
    model: str | None = None,
) -> dict[str, Any]:
    """`audit` on the first `rows` prompts, or all for 0. Neighbouring rows with the same prompt are one."""
    require(rows >= 0, f"--rows must be 0 or more, but it is {rows}.")
    reward = reward_maker(text, timeout_s=timeout_s, model=model)()
    reward.of_text([])
    examples = _joined(map(_with_responses, read_examples(path, columns)))
    return {"reward": text} | audit(reward, itertools.islice(examples, rows or None), tolerance)


def _with_responses(example: Example) -> Example:
    """Besides the usual layouts, that of GSM8K's model solutions: columns that hold a `solution` and `is_correct`."""
    marked = [x for x in example.columns.values() if isinstance(x, Mapping) and {"solution", "is_correct"} <= x.keys()]
    if not marked:
        return with_responses(example)
    responses = tuple(Response(str(x["solution"]), float(bool(x["is_correct"]))) for x in marked)
    worked = example.columns.get("ground_truth")
    return replace(example, responses=responses, solution=worked if isinstance(worked, str) else example.solution)


def _joined(examples: Iterable[Example]) -> Iterator[Example]:
    for _, (first, *others) in itertools.groupby(examples, lambda example: (example.prompt, example.answer)):
        yield replace(first, responses=tuple(x for example in (first, *others) for x in example.responses or ()))
