"""Scoring a file of completions with a reward, without a model."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl_llm.data.disk_list import View, spool
from jaxrl_llm.data.examples import Example, answer_and_columns, find_prompt, raw_answer, seen
from jaxrl_llm.data.layouts import lay_out
from jaxrl_llm.data.messages import is_conversation, prefill_of
from jaxrl_llm.data.reading import folder_of, parse_columns, read_rows
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.launch.reward_config import reward_maker
from jaxrl_llm.rewards import Completion, text_of

_ROWS_AT_ONCE = 256


def score_file(
    text: str, path: str | Path, columns: str = "", timeout_s: float = 300.0, model: str | None = None
) -> Iterator[dict[str, Any]]:
    """Each row with its `reward`, which is None if it is unscored, and with `rewards` if that has several components.

    Neighbouring rows with the same prompt are one group.
    """
    reward = reward_maker(text, timeout_s=timeout_s, model=model)()
    reward.of_text([])
    rows = spool(
        (row, _completion(lay_out(row, parse_columns(columns)).row, place)) for place, row in read_rows(path, columns)
    )
    require(bool(rows), f'{path} is empty. Each line should be like {{"completion": "...", "answer": "..."}}.')
    reward.check(View(lambda place: rows[place][1].example, range(len(rows))))
    groups = itertools.groupby(rows, lambda pair: pair[1].example.prompt or object())
    numbered = ([(row, x._replace(group=number)) for row, x in group] for number, (_, group) in enumerate(groups))
    while batch := [pair for group in itertools.islice(numbered, _ROWS_AT_ONCE) for pair in group]:
        values = reward.of_text([completion for _, completion in batch])
        for index, (row, _) in enumerate(batch):
            # Through text, so that it is 0.1 and not 0.10000000149.
            found = {name: None if math.isnan(x[index]) else float(str(x[index])) for name, x in values.items()}
            yield row | {"reward": found.pop("reward")} | ({"rewards": found} if len(found) > 1 else {})


def _completion(row: dict[str, Any], place: str) -> Completion:
    row = dict(seen(row, place, folder_of(place)))
    text = next((value or "" for key, value in row.items() if key.strip().lower() == "completion"), None)
    if not isinstance(text, str) and not is_conversation(text):
        raise UserError(f"{place}: there is no text under 'completion' (the keys are {list(row)}). Add it.")
    (answer, columns), prompt = answer_and_columns(row), row.get(find_prompt(row) or "", "")
    example = Example(prompt, answer, columns=columns, place=place, raw_answer=raw_answer(row))
    return Completion(
        example, text_of(text) or "", prompt_end=prompt if isinstance(prompt, str) else prefill_of(prompt)
    )
