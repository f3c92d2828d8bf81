"""An answer as a value and a unit, with exact arithmetic for the forms that need no algebra."""

import re
from fractions import Fraction
from typing import NamedTuple

_TEXT = r"\\(?:text|textbf|textrm|textnormal|mbox|mathrm|mathbf)"
_REWRITES = [
    ("\N{MINUS SIGN}", "-"),
    ("\N{MULTIPLICATION SIGN}", r"\\times "),
    (r"\\[dt]frac", r"\\frac"),
    (r"(?<![\\A-Za-z])pi(?![A-Za-z])|π", r"\\pi "),
    (r"(?:√|(?<![\\A-Za-z])sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|[a-z]))", r"\\sqrt{\1\2\3}"),
    (r"(?<=[\d%]) \((?:\$|([A-Za-z%][A-Za-z /.-]*)(?:\^?[23])?)\)\s*$", r"\\text{ \1}"),  # As in ASDiv: 9 (apples).
    (r"\\text\{ \}$", ""),
    (r"\\(?:left|right|displaystyle)\b|\\?\$|[€£]|\\[()\[\]]", ""),
    (r"\\! ?|\{(?=,\})|(?<=\{,)\}", ""),
    (r"(?<=\d)(?:\\[,; ]|[~\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\\mathrm\{([ei])\}", r"\1"),
    (rf"{_TEXT} ?\{{ ?(-?[\d.,]+) ?\}}", r"\1"),
    (r"\\%", "%"),
    (r"\^ ?\{? ?\\circ(?: ?\})?|°|\\degree", r"\\text{ degrees}"),
    (r"\s+", " "),
]
_UNIT = re.compile(
    rf"(.*?[\w)}}]) ?(?:{_TEXT} ?\{{([^{{}}\d]+)\}}|(?<= )([A-Za-z][A-Za-z /]*)|(%))(?:\^\{{?([23])\}}?)?"
)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SPELLINGS = {
    "%": "percent percentage pct",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inche",
    "ft": "foot feet",
    "mi": "mile",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "l": "liter litre",
    "ml": "milliliter millilitre",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "degree": "deg",
}
_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in (unit, *words.split())}
_NO_UNITS = frozenset("or and not plus minus times more less pi e i squared cubed factorial half halves thirds".split())  # noqa: SIM905
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_FRACTION = rf"\\frac ?(?:\{{ ?(-?(?:{_NUMBER})) ?\}}|(\d)) ?(?:\{{ ?(-?(?:{_NUMBER})) ?\}}|(\d))"


class Quantity(NamedTuple):
    text: str
    """Without the unit, and in one spelling."""
    unit: str
    value: Fraction | None
    """None unless it is a number in a plain form."""


def read(answer: str) -> Quantity:
    answer = answer.translate(_FULL_WIDTH)
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    text, words, scale = answer.strip(" *").removesuffix(".").strip(), [], 1
    if (match := _UNIT.fullmatch(text)) and re.search(r"\d|\\pi", match[1]):
        found = [
            word if word in _UNITS else word.removesuffix("s")
            for word in re.findall(r"[^\s.]+", (match[2] or match[3] or match[4]).lower())
        ]
        is_variable = bool(match[3]) and len(match[3]) < 3 and (len(match[3]) < 2 or match[3].lower() not in _UNITS)
        is_value = _value(match[1].strip()) is not None or not match[3]
        if is_value and not is_variable and _NO_UNITS.isdisjoint({*found, *(word + "s" for word in found)}):
            text, words = match[1].strip(), found + {"2": ["square"], "3": ["cubic"]}.get(match[5], [])
    while words and words[0] in _SCALES:
        scale *= _SCALES[words.pop(0)]
    value = _value(text)
    unit = " ".join(sorted(_UNITS.get(word, word) for word in words))
    return Quantity(text if scale == 1 else f"({text})*{scale}", unit, None if value is None else value * scale)


def words_of(text: str) -> str | None:
    """An answer that is a word or a choice, not a formula."""
    bare = re.sub(rf"{_TEXT} ?\{{([^{{}}]*)\}}", r"\1", text).strip()
    is_word = re.fullmatch(
        r"\(?[A-Z]\)?|[A-Za-z][A-Za-z' -]*" if bare != text else r"\(?[A-Z]\)?|[A-Za-z]{3}[A-Za-z' ]*", bare
    )
    return bare.strip("()").casefold() if is_word else None


def _value(text: str) -> Fraction | None:
    sign, text = (-1, text[1:].strip()) if text.startswith("-") else (1, text.removeprefix("+"))
    try:
        if re.fullmatch(_NUMBER, text, re.ASCII):
            return sign * _plain(text)
        if match := re.fullmatch(rf"(\d+ ?)?{_FRACTION}", text):
            return sign * (int(match[1] or 0) + _plain(match[2] or match[3]) / _plain(match[4] or match[5]))
        if match := re.fullmatch(rf"(?:(\d+) )?({_NUMBER}) ?/ ?({_NUMBER})", text):
            return sign * (int(match[1] or 0) + _plain(match[2]) / _plain(match[3]))
        if match := re.fullmatch(r"(\d*\.(\d*))\\(?:overline|bar) ?\{(\d+)\}", text):
            return sign * (
                _plain(f"0{match[1]}") + Fraction(int(match[3]), int("9" * len(match[3])) * 10 ** len(match[2]))
            )
        if match := re.fullmatch(
            rf"({_NUMBER})(?:[eE]([-+]?\d{{1,3}})| ?(?:\\times|\\cdot|\*) ?10\^(?:\{{(-?\d{{1,3}})\}}|(\d)))", text
        ):
            return sign * _plain(match[1]) * Fraction(10) ** int(match[2] or match[3] or match[4])
    except ZeroDivisionError:
        pass
    return None


def _plain(number: str) -> Fraction:
    return Fraction(number.replace(",", ""))
