"""Instructions that a program can check, under the names and arguments of IFEval (Zhou et al. 2023)."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.errors import UserError, require, unknown
from jaxrl_llm.verifiers.answers import Grade, structured
from jaxrl_llm.verifiers.reader import after_thinking


def _compares(count: int, relation: str, bound: int) -> bool:
    relations = {
        "at least": count >= bound,
        "less than": count < bound,
        "at most": count <= bound,
        "exactly": count == bound,
    }
    if relation not in relations:
        raise unknown("relation", relation, relations)
    return relations[relation]


def _uses(text: str, word: str) -> int:
    return len(re.findall(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))


def _parts(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(?:json)?|```$", "", text, flags=re.IGNORECASE))
    except (ValueError, RecursionError):
        return False
    return True


def _starts_paragraph(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = _parts(text, "\n\n")
    words = re.findall(r"[\w-]+", "".join(paragraphs[nth_paragraph - 1 : nth_paragraph]).lower())
    return len(paragraphs) == num_paragraphs and words[:1] == [first_word.lower()]


CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(_uses(text, word) for word in keywords),
    "keywords:forbidden_words": lambda text, forbidden_words: not any(_uses(text, word) for word in forbidden_words),
    "keywords:frequency": lambda text, keyword, frequency, relation: _compares(
        _uses(text, keyword), relation, frequency
    ),
    "keywords:letter_frequency": lambda text, letter, let_frequency, let_relation: _compares(
        text.lower().count(letter.lower()), let_relation, let_frequency
    ),
    "length_constraints:number_words": lambda text, num_words, relation: _compares(
        len(re.findall(r"\w+", text)), relation, num_words
    ),
    "length_constraints:number_sentences": lambda text, num_sentences, relation: _compares(
        sum(any(map(str.isalnum, x)) for x in re.split(r"[.!?][\"')]?\s", text)), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: len(_parts(text, "***")) == num_paragraphs,
    "length_constraints:nth_paragraph_first_word": _starts_paragraph,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(re.findall(r"\[[^\[\]\n]+\]", text)) >= num_placeholders
    ),
    "detectable_content:postscript": lambda text, postscript_marker: postscript_marker.lower() in text.lower(),
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        sum(line.lstrip()[:2] in ("* ", "- ") for line in text.splitlines()) == num_bullets
    ),
    "detectable_format:constrained_response": lambda text: (
        sum(f"My answer is {x}." in text for x in ("yes", "no", "maybe")) == 1
    ),
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        len(re.findall(r"\*[^\s*][^\n*]*\*", text)) >= num_highlights
    ),
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(rf"{re.escape(section_spliter)} ?\d", text)) >= num_sections
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:title": lambda text: bool(re.search(r"<<[^\s<>][^\n<>]*>>", text)),
    "combination:two_responses": lambda text: len(_parts(text, "******")) == len({*_parts(text, "******")}) == 2,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: text.lower().startswith(
        prompt_to_repeat.strip().lower()
    ),
    "startend:end_checker": lambda text, end_phrase: text.strip('"').lower().endswith(end_phrase.strip().lower()),
    "startend:quotation": lambda text: len(text) > 2 and text[0] == text[-1] == '"',
    "change_case:capital_word_frequency": lambda text, capital_frequency, capital_relation: _compares(
        sum(map(str.isupper, text.split())), capital_relation, capital_frequency
    ),
    "change_case:english_capital": str.isupper,
    "change_case:english_lowercase": str.islower,
    "punctuation:no_comma": lambda text: "," not in text,
}
_NEEDS_A_MODEL = "language:response_language"


def instructions(
    completion: str, instruction_id_list: Sequence[str], kwargs: Any = None, *, partial: bool = False
) -> Grade:
    """1 if the response follows all of a row's instructions; with `partial`, the share. An empty one follows none.

    `kwargs` has each one's arguments. No language is recognised, so a row that asks for one is unscored.
    """
    names, text = structured(instruction_id_list), after_thinking(completion).strip()
    if not names or _NEEDS_A_MODEL in names:
        return None
    arguments, kept = structured(kwargs) or [{}] * len(names), 0
    require(isinstance(names, list) and len(names) == len(arguments), "Each instruction needs an entry in 'kwargs'.")
    for name, given in zip(names, arguments, strict=True):
        if name not in CHECKS:
            raise unknown("instruction", name, CHECKS)
        try:
            kept += CHECKS[name](text, **{key: x for key, x in (given or {}).items() if x is not None}) and bool(text)
        except TypeError as error:
            raise UserError(f"The instruction '{name}' has the wrong arguments ({error}).") from None
    return {"reward": kept / len(names) if partial else float(kept == len(names)), "correct": float(kept == len(names))}
