"""What a text has put in `\\boxed{}`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxrl_llm.verifiers import quantities

_BOX = re.compile(r"\\(?:boxed|fbox)\b ?")
_BRACE = re.compile(r"\\.|[{}]")
_MARKUP = re.compile(r"\\(?:text|mbox|q?quad)|\\[()\[\],;: \\]|[${}*~]")
_ASSIGNMENT = re.compile(r"(?<![A-Za-z\\])[A-Za-z](?:_\{? ?\w{1,3} ?\}?)?\s*=")
_JOINS = re.compile(r"[\s,;]*(?:(?:[\w()]+ +){0,4}and[\s,;]*)?")
_HEDGES = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b", re.IGNORECASE)
_LONGEST_GAP = 60
_MOST_BOXES = 32


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def last_box(text: str) -> str | None:
    """What the last `\\boxed` holds; empty if it is not closed, and None if there is none.

    Boxes that are joined by commas, "and" or "or" are one answer, a list. So a hedge does not equal either candidate.
    """
    boxes = [_box_at(text, opening) for opening in list(_BOX.finditer(text))[-_MOST_BOXES:]]
    if not boxes:
        return None
    chosen = [boxes.pop()]
    for box in reversed(boxes):
        if box.end > chosen[0].start:  # It is round the one that follows, or was never closed.
            continue
        if not _are_neighbours(text[box.end : chosen[0].start]):
            break
        chosen.insert(0, box)
    return listed(box.content for box in chosen) if chosen[-1].content else ""


def listed(answers: Iterable[str]) -> str:
    """The answers as one text, in which each value comes once however it was spelled."""
    answers = list(answers)
    if len(answers) == 1:
        return answers[0]
    distinct = {}
    for answer in answers:
        named = _ASSIGNMENT.match(answer)
        read = quantities.read(answer[named.end() if named else 0 :][:1000])
        value = read.value / 100 if read.value is not None and read.unit == "%" else read.value
        distinct[read.text if value is None else value] = answer
    return ", ".join(answers if len(distinct) > 1 else answers[-1:])


def _box_at(text: str, opening: re.Match) -> _Box:
    at, depth = opening.end(), 0
    if not text.startswith("{", at):
        word = re.split(r"[\s$]", text[at : at + 1000], maxsplit=1)[0]
        return _Box(opening.start(), at + len(word), word)
    for brace in _BRACE.finditer(text, at):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return _Box(opening.start(), brace.end(), text[at + 1 : brace.start()])
    return _Box(opening.start(), len(text), "")


def _are_neighbours(gap: str) -> bool:
    if len(gap) > _LONGEST_GAP:
        return False
    words = " ".join(_MARKUP.sub(" ", _ASSIGNMENT.sub(" ", gap)).split())
    return bool(_JOINS.fullmatch(words) or _HEDGES.search(words))
