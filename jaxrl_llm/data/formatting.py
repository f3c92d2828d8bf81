"""From one example to its tokens, within the limits."""

import collections
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.attachments import images_of
from jaxrl_llm.data.continuations import encode_response, images_within, step_ends
from jaxrl_llm.data.examples import Example, Transcript, find_column
from jaxrl_llm.data.image_formats import Placed
from jaxrl_llm.data.messages import Messages, offering
from jaxrl_llm.data.responses import with_responses
from jaxrl_llm.data.tokenizer import Tokenizer
from jaxrl_llm.errors import UserError, require, unknown

_SHORT_TEXT = 2**17
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Formatting:
    """How an example's prompt becomes tokens."""

    chat: str = "auto"
    """Which text prompts are sent as a user's message: "always", "never", or "auto" for `question` and `problem`
    columns when the model has a chat template."""
    system_prompt: str = ""
    """Put before chats that have no system message."""
    max_prompt_tokens: int | None = None
    max_response_tokens: int | None = None
    """For the responses that come with the data."""
    drop_long_rows: bool = False
    """Whether a row over a limit is left out, with a warning, or is an error. It is never cut."""

    def __post_init__(self) -> None:
        if self.chat not in ("auto", "always", "never"):
            raise unknown("data.chat", self.chat, ("auto", "always", "never"))

    def prompt(self, example: Example, tokenizer: Tokenizer) -> str | Messages:
        prompt = example.prompt
        if prompt == "":
            return prompt
        if isinstance(prompt, str):
            suits_chat = example.is_question and tokenizer.chat_template is not None
            if self.chat == "never" or (self.chat == "auto" and not suits_chat):
                require(
                    not self.system_prompt,
                    "A system prompt needs a chat, but this is plain text. Set data.chat=always.",
                )
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        return offering(prompt, example.columns.get(find_column(example.columns, ["tools"]) or ""))


class Encoded(NamedTuple):
    example: Example
    prompt: np.ndarray
    contexts: dict[str, np.ndarray]
    responses: list[tuple[np.ndarray, np.ndarray]]
    """Each one's tokens, and which of them the assistant wrote."""
    labels: list[dict[int, float]]
    """For each response: its steps' labels, by the place of their last token."""
    is_chat: bool
    images: dict[str, Placed]
    """By the name of each context, and under "" the prompt's."""
    response_images: list[Placed]

    @property
    def answer(self) -> np.ndarray:
        return np.frombuffer((self.example.answer or "").encode(), np.uint8)


def encode_example(tokenizer: Tokenizer, example: Example, formatting: Formatting, responses: bool) -> Encoded:
    example = with_responses(example) if responses else example

    def tokens(prompt: str | Messages) -> np.ndarray:
        found = tokenizer.encode(formatting.prompt(replace(example, prompt=prompt), tokenizer))
        require(bool(prompt) or responses, "there is only a text to imitate. Give a 'prompt', or use the recipe 'sft'.")
        if not found and not prompt and tokenizer.eos_id is not None:  # A text then starts as after another one.
            found = [tokenizer.eos_id]
        require(bool(found), "the prompt has no tokens. Fill it in or remove the row.")
        return np.asarray(found, np.int32)

    try:
        prompt, shown = tokens(example.prompt), formatting.prompt(example, tokenizer)
        stored = [encode_response(tokenizer, shown, x.content) for x in example.responses or () if responses]
        labels = [
            dict(zip(step_ends(tokenizer, ids, [text for text, _ in x.steps]), (y for _, y in x.steps), strict=False))
            for x, (ids, _) in zip(example.responses or (), stored, strict=False)
        ]
        contexts = {name: tokens(context) for name, context in example.contexts.items()}
        images = {name: tokenizer.placed(images_of(example.contexts[name]), list(x)) for name, x in contexts.items()}
        images[""] = tokenizer.placed(images_of(shown), prompt)  # type: ignore[arg-type]
        within = [
            tokenizer.placed(images_within(x.content), *found)
            for x, found in zip(example.responses or (), stored, strict=False)
        ]
    except UserError as error:
        raise UserError(f"{example.place}: {error}") from None
    arrays = [(np.asarray(x, np.int32), np.asarray(own, bool)) for x, own in stored]
    return Encoded(example, prompt, contexts, arrays, labels, not isinstance(shown, str), images, within)


def within_limits(
    tokenizer: Tokenizer, examples: Iterable[Example], formatting: Formatting, responses: bool
) -> Iterator[Encoded]:
    """The examples encoded, but for those over a limit."""
    limits, total = {"prompt": formatting.max_prompt_tokens, "response": formatting.max_response_tokens}, 0
    counts, firsts, has_images = collections.Counter[str](), dict[str, str](), False
    for example in examples:
        total += 1
        example = with_responses(example) if responses else example
        excess = _plain_excess(tokenizer, example, limits, responses)
        if excess is None:
            row = encode_example(tokenizer, example, formatting, responses)
            has_images |= bool(row.images[""].at)
            if (excess := _excess(row, limits)) is None:
                yield row
                continue
        kind, size = excess
        counts[kind] += 1
        firsts.setdefault(kind, f"the first has {size} ({example.place})")
    for kind, count in counts.items():
        found = f"{count} of {total} rows have a {kind} of over {limits[kind]} tokens; {firsts[kind]}."
        require(
            formatting.drop_long_rows and counts.total() < total,
            f"{found} Raise data.max_{kind}_tokens, or set data.drop_long_rows=true to train on the rest."
            + " A lower model.image_size gives images fewer tokens." * has_images,
        )
        _log.warning("%s They are left out.", found)


def _excess(row: Encoded, limits: dict[str, int | None]) -> tuple[str, str] | None:
    """Which part of the row is over its limit, and its size."""
    parts = {"prompt": [row.prompt, *row.contexts.values()], "response": [tokens for tokens, _ in row.responses]}
    for kind, limit in limits.items():
        if limit is not None and (size := max(map(len, parts[kind]), default=0)) > limit:
            return kind, str(size)
    return None


def _plain_excess(
    tokenizer: Tokenizer, example: Example, limits: dict[str, int | None], responses: bool
) -> tuple[str, str] | None:
    """The same for a text whose start alone is far over the limit. Tokenising all of it could take gigabytes."""
    stored = [x.content for x in example.responses or () if responses and not isinstance(x.content, Transcript)]
    parts = {"prompt": [example.prompt], "response": stored}
    for kind, limit in limits.items():
        if limit is None:
            continue
        for part in parts[kind]:
            text = part if isinstance(part, str) else "".join(message.get("content") or "" for message in part)
            start = text[: max(32 * limit, _SHORT_TEXT)]
            if len(start) < len(text) and len(tokenizer.vocabulary.encode(start, add_special=False)) > 2 * limit:
                return kind, f"{len(text):,} characters"
    return None
