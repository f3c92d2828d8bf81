"""Examples: a prompt, a gold answer and any other columns, from the layouts that datasets use."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_llm.data.arrow import without_padding
from jaxrl_llm.data.attachments import VIDEO_FRAMES, with_images
from jaxrl_llm.data.images import Image
from jaxrl_llm.data.layouts import ANSWER_COLUMNS, PROMPT_COLUMNS, LaidOut, lay_out
from jaxrl_llm.data.messages import Messages, carries_loss, is_conversation
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.verifiers.answers import as_text, final_gold


class Share(NamedTuple):
    """The part of a mixture that an example belongs to."""

    part: int
    weight: float


class Transcript(NamedTuple):
    """A response that is already tokens."""

    tokens: list[int]
    written: list[bool]
    images: tuple[Image, ...] = ()
    """Those among the tokens that the assistant did not write."""


@dataclass(frozen=True)
class Response:
    """A response that came with the data, with any reward or scores that it has there."""

    content: str | Messages | Transcript
    reward: float = 1.0
    scores: Mapping[str, float] = field(default_factory=dict)
    is_demonstration: bool = True
    steps: tuple[tuple[str, float], ...] = ()
    """For a process reward model: the text of each step in the content, and its label from 0 to 1."""


@dataclass(frozen=True)
class Example:
    """One row of the data, as text: a prompt, its gold answer, and any other columns."""

    prompt: str | Messages
    answer: str | None = None
    is_question: bool = False
    """Whether a text prompt is something to ask in a chat. If not, it is text for the model to continue."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """What a host reward receives as keywords."""
    place: str = field(default="an example", compare=False)
    """Where it came from, for messages."""
    solution: str | None = None
    """The worked answer, which is the demonstration of a row that has no other response."""
    responses: tuple[Response, ...] | None = None
    """None until `with_responses` has read them from the columns."""
    is_implicit: bool = False
    """Whether the prompt was cut from the start of the responses."""
    contexts: Mapping[str, str | Messages] = field(default_factory=dict)
    """By model name: what that model is shown instead of the prompt."""
    share: Share | None = None
    source: "Example | None" = None
    """If an environment made its prompt: the example that it was reset with."""
    raw_answer: Any = field(default=None, kw_only=True, compare=False)
    """The gold's column as the file has it, such as GSM8K's worked solution with its "####"."""


def to_examples(rows: Iterable[Example | Mapping[str, Any]], video_frames: int = VIDEO_FRAMES) -> list[Example]:
    """Examples from dictionaries that are laid out like a file's rows, such as a Hugging Face data set's."""
    return list(each_example(rows, video_frames))


def each_example(rows: Iterable[Example | Mapping[str, Any]], video_frames: int = VIDEO_FRAMES) -> Iterator[Example]:
    is_from_arrow = hasattr(rows, "features")
    for number, row in enumerate(rows, 1):
        require(isinstance(row, Example | Mapping), f"row {number}: found a {type(row).__name__}, not a dictionary.")
        if isinstance(row, Example):
            yield row
        else:
            yield from_row(lay_out(without_padding(row) if is_from_arrow else row), f"row {number}", None, video_frames)


def find_column(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """The key of the first of `names` that has a value in `row`, whatever its case."""
    keys = {key.strip().lower(): key for key, value in row.items() if value is not None}
    return next((name if row.get(name) is not None else keys[name] for name in names if name in keys), None)


def find_prompt(row: Mapping[str, Any]) -> str | None:
    return find_column(row, PROMPT_COLUMNS)


def gold_column(row: Mapping[str, Any]) -> str | None:
    """The key of the column that holds a row's gold. In verl's layout that is `reward_model`."""
    verl = find_column(row, ["reward_model"])
    return find_column(row, ANSWER_COLUMNS) or (verl if verl and isinstance(row[verl], Mapping) else None)


def raw_answer(row: Mapping[str, Any]) -> Any:
    """A row's gold as the file has it; None if it has none."""
    if (key := gold_column(row)) is None:
        return None
    return row[key] if key.strip().lower() in ANSWER_COLUMNS else row[key].get("ground_truth")


def answer_and_columns(row: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """A row's gold as text, and its columns as a host reward gets them: unchanged, but `answer` is the final gold."""
    if gold_column(row) is None:
        return None, dict(row)
    answer = final_gold(raw_answer(row))
    return as_text(answer), {**row, "answer": answer if as_text(answer) else None}


def implicit_prompt(row: Mapping[str, Any]) -> str | Messages | None:
    """What comes before the assistant's part in 'chosen' and 'rejected', 'messages' or 'text'; None if nothing does."""
    chosen, rejected, messages, text = (
        row.get(find_column(row, [name]) or "") for name in ("chosen", "rejected", "messages", "text")
    )
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = chosen[: _alike(chosen, rejected)]
        return shared[: max(*map(shared.rfind, " \n"), 0)].rstrip()  # Not within a word, whose tokens would differ.
    if is_conversation(chosen) and is_conversation(rejected):
        return chosen[: min(_alike(chosen, rejected), len(chosen) - 1)] or None
    if is_conversation(messages):
        return _question_in(messages, gold_column(row) is not None)
    return "" if isinstance(text, str) and text.strip() else None


def before_demonstration(messages: Messages) -> Messages:
    """A chat up to the assistant's first turn that SFT trains on."""
    asked = next((place for place, message in enumerate(messages) if message["role"] == "user"), 0)
    return messages[: next((place for place, x in enumerate(messages) if place > asked and carries_loss(x)), None)]


def _question_in(messages: Messages, has_gold: bool) -> Messages:
    """A chat that waits for a reply is the prompt as a whole. In any other, a gold is for the last question."""
    if messages[-1]["role"] != "assistant":
        return messages
    asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
    return messages[: asked[-1] + 1] if has_gold and asked else before_demonstration(messages)


def _alike(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that both share."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def seen(
    row: Mapping[str, Any], place: str, folder: Path | None, video_frames: int = VIDEO_FRAMES
) -> Mapping[str, Any]:
    """`with_images`, whose errors say where the row is."""
    require(video_frames >= 1, f"data.video_frames must be at least 1, but it is {video_frames}.")
    try:
        return with_images(row, folder, video_frames)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def from_row(laid: LaidOut, place: str, folder: Path | None = None, video_frames: int = VIDEO_FRAMES) -> Example:
    """`folder` is where the paths of its images start."""
    given = laid.row
    key = find_prompt(given)
    row = seen(given, place, folder, video_frames)
    answer, columns = answer_and_columns(row)
    worked = find_column(row, ("solution", "answer"))
    solution = laid.worked or (None if worked is None else as_text(row[worked]))
    if key is None and (start := implicit_prompt(row)) is not None:
        return Example(start, answer, False, columns, place, solution, is_implicit=True, raw_answer=raw_answer(row))
    if key is None:
        filled = [name for name, value in row.items() if value is not None]
        raise UserError(
            f"{place}: no prompt; only {filled} have values. Give a 'prompt', 'question' or 'problem', "
            "or name the column, as in data.columns=question=NAME."
        )
    prompt = row[key]
    if isinstance(prompt, str):
        require(bool(prompt.strip()), f"{place}: '{key}' is empty. Fill it in or remove the row.")
    else:
        require(
            is_conversation(prompt),
            f'{place}: \'{key}\' must be text, or a list of messages like {{"role": "user", "content": "..."}}.',
        )
        prompt = [{name: x for name, x in message.items() if x is not None or name == "content"} for message in prompt]
    is_question = key.strip().lower() != "prompt"
    if not is_question:
        del columns[key]
    elif isinstance(given[key], str):
        columns[key] = given[key]
    return Example(prompt, answer, is_question, columns, place, solution, raw_answer=raw_answer(row))
