"""Evaluation prompts that were also trained on."""

import logging
import unicodedata
from collections.abc import Iterable, Sequence

from jaxrl_llm.data import Example, Image
from jaxrl_llm.data.attachments import MARK, images_of
from jaxrl_llm.data.caching import cached_value, derived_key

_log = logging.getLogger(__name__)


def leaked(evaluation: Sequence[Example], training: Iterable[Example]) -> list[tuple[str, str]]:
    """Finds the evaluation examples that are also in the training data, and warns of them. It gives the place of each,
    with that of its first match.

    Twins have the same images and user's messages, but for case and white space. A rewording is not found.
    """
    wanted = dict.fromkeys(content_of(example) for example in evaluation if example.prompt)

    def first_places() -> dict[object, str]:
        places: dict[object, str] = {}
        for example in training:
            if (content := content_of(example)) in wanted:
                places.setdefault(content, example.place)
        return places

    twins = cached_value(derived_key(training, "twins", wanted), first_places)
    found = [(example.place, twins[content_of(example)]) for example in evaluation if content_of(example) in twins]
    if found:
        _log.warning(
            "%d of the %d evaluation prompts are also in the training data, which flatters the accuracy. "
            "The first is %s, as %s.", len(found), len(evaluation), *found[0],
        )  # fmt: skip
    return found


def content_of(example: Example) -> tuple[str, tuple[Image, ...]]:
    """What twins have in common."""
    prompt = example.prompt
    text = prompt if isinstance(prompt, str) else "".join(x.get("content") or "" for x in prompt if x["role"] == "user")
    return "".join(unicodedata.normalize("NFKC", text).replace(MARK, "").casefold().split()), images_of(prompt)
