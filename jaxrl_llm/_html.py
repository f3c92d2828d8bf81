"""HTML for a report and for a notebook, from the Jinja templates in `templates/`. All text in it is escaped."""

import functools
import itertools
import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2

from jaxrl_llm.transcribing import shortened

Record = Mapping[str, Any]
"""A line of `samples.jsonl`."""


@dataclass(frozen=True)
class Html:
    """Shows itself in a notebook."""

    text: str = field(repr=False)

    def _repr_html_(self) -> str:
        return self.text


class Piece(NamedTuple):
    """One of the policy's tokens, or with no `chance` all that the environment wrote in one turn."""

    text: str
    chance: float | None = None
    advantage: float | None = None


class Response(NamedTuple):
    record: Record
    pieces: list[Piece]


class Group(NamedTuple):
    responses: list[Response]
    scale: float
    """The size of its largest advantage, which gets the strongest colour."""


def render(template: str, **values: Any) -> str:
    """Characters that UTF-8 or HTML cannot hold are replaced."""
    page = _environment().get_template(template).render(page_id=uuid.uuid4().hex, **values)
    return page.encode(errors="replace").decode().replace("\0", "\ufffd")


def groups(records: Sequence[Record]) -> list[Group]:
    """Each run of records with one prompt is a group."""
    runs = itertools.groupby(records, lambda record: (record.get("group"), record["prompt"]))
    return [_group([Response(record, _pieces(record)) for record in run]) for _, run in runs]


def _group(responses: list[Response]) -> Group:
    sizes = [abs(piece.advantage) for response in responses for piece in response.pieces if piece.advantage]
    return Group(responses, max(sizes, default=1))


def _pieces(record: Record) -> list[Piece]:
    texts = record.get("tokens", ())
    advantages = record.get("advantages")
    if not isinstance(advantages, list):
        advantages = [advantages] * len(texts)
    tokens = zip(texts, record.get("logprobs", ()), advantages, strict=True)
    pieces = []
    for is_own, run in itertools.groupby(tokens, lambda token: token[1] is not None):
        if is_own:
            pieces += [Piece(text, math.exp(min(logprob, 0)), advantage) for text, logprob, advantage in run]
        else:
            pieces.append(Piece(shortened(text for text, _, _ in run)))
    return pieces


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("jaxrl_llm", "templates")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
