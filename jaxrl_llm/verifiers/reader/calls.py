"""Tool calls: JSON within `<tool_call>` tags. The JSON decoder says where one ends, so a tag in a string is data."""

import json
import re
from typing import Any, NamedTuple

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_MOST_UNREADABLE = 32  # Each costs a pass over the text, to say where it failed.


class CallBlock(NamedTuple):
    start: int
    end: int
    """Of what lies between its tags."""
    values: list[Any] | None
    """The JSON values in it, with lists unpacked. None if it holds anything else."""
    is_closed: bool


def tool_calls_in(text: str) -> list[CallBlock]:
    blocks: list[CallBlock] = []
    at = unreadable = 0
    while (tag := text.find(OPEN, at)) >= 0 and unreadable < _MOST_UNREADABLE:
        start = tag + len(OPEN)
        values, at = _values(text, start)
        unreadable += values is None
        blocks.append(CallBlock(start, at, values, text.startswith(CLOSE, at)))
    return blocks


def without_arguments(text: str) -> str:
    """The text with spaces in the place of each call's JSON, so that any tag left in it is a real one."""
    pieces, at = [], 0
    for block in tool_calls_in(text):
        pieces += [text[at : block.start], " " * (block.end - block.start)]
        at = block.end
    return "".join([*pieces, text[at:]])


def _values(text: str, start: int) -> tuple[list[Any] | None, int]:
    """The values from `start` to the next tag or the text's end, and where they end."""
    values, at = [], _after_space(text, start)
    while text.startswith(("{", "["), at):
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError):
            return None, start
        values += value if isinstance(value, list) else [value]
        at = _after_space(text, end)
    return (values, at) if at == len(text) or text.startswith((OPEN, CLOSE), at) else (None, start)


def _after_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]
