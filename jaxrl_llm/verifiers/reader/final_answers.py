"""The answer that a response ends on: a value, a few words, or one of some options."""

import re
import string
from collections.abc import Callable, Sequence

from jaxrl_llm.verifiers.numbers import final_number
from jaxrl_llm.verifiers.reader.boxes import last_box, listed
from jaxrl_llm.verifiers.reader.reasoning import answer_part

LONGEST_ANSWER = 1000

_ANNOUNCEMENT = r"\banswer\**\s*(?:is\b\s*:?|:)"
_OF_WORDS = re.compile(_ANNOUNCEMENT, re.IGNORECASE)
_OF_A_VALUE = re.compile(rf"^####|{_ANNOUNCEMENT}", re.IGNORECASE | re.MULTILINE)
_OF_AN_OPTION = re.compile(rf"{_ANNOUNCEMENT}|\b(?:option|choice)\**\s*(?:is\b\s*:?|:)", re.IGNORECASE)
# As in Pandoc, a dollar sign before a digit opens a price and closes nothing. Spaces within the signs need a command.
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\$([^$\s](?:[^$]*[^$\s])?)\$(?!\d)|\$(\s+\\[^$]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL
)
_VALUE = r"-?\$?\d[\d,]*(?:[./]\d+)?%?"
_CANDIDATES = re.compile(
    rf"({_VALUE})(?: [a-z]+)?[\s,]*\(?(?:or|maybe|perhaps)\b(?: (?:maybe|perhaps|possibly))? +(?={_VALUE})"
)
_LETTER = re.compile(r"(?:[Oo]ption )?[(\[]?([A-Z](?![\w'])|[a-z](?=[).]? *$))")
_REASON = re.compile(r" *$|[.):,;\]*\n]| [-(\N{EN DASH}\N{EM DASH}]| (?:because|since|as|which|given|due|is correct)\b")


def final_answer(completion: str) -> str:
    """The text of the value that a response ends on; empty if it has none. Several candidates come as a list."""
    text = answer_part(completion)
    if (answer := last_box(text)) is None:
        if (line := _announced(_OF_A_VALUE, text)) is not None:
            answer = _stated(line)
        elif "</answer>" in completion and "\n" not in text.strip():
            answer = _stated(text.strip()[:LONGEST_ANSWER])
        else:
            answer = _closing_value(text)
    return "" if len(answer) > LONGEST_ANSWER or re.search(r"[(\[{]{32}", answer) else answer.strip()


def short_answer(completion: str) -> str:
    """The `<answer>` block, the last box, the line after the last "Answer:", or else all that follows the reasoning."""
    text = answer_part(completion)
    if (boxed := last_box(text)) is not None:
        return _plain(boxed)
    line = _announced(_OF_WORDS, text)
    return text if line is None else line


def chosen_option(completion: str, options: Sequence[str], normalise: Callable[[str], str]) -> int | None:
    """The option that the last box or announcement names, by its letter or its whole text. Two name nothing.

    A box that names no option at all belongs to the working, and an announcement after it counts instead.
    """
    text = answer_part(completion)
    boxed, line = last_box(text), _announced(_OF_AN_OPTION, text)
    if boxed is not None and ((chosen := _option(_plain(boxed), options, normalise)) is not None or line is None):
        return chosen
    if boxed is not None and _LETTER.match(_plain(boxed).strip()):  # A hedge, which a later line does not undo.
        return None
    return _option(text if line is None else line, options, normalise)


def _option(said: str, options: Sequence[str], normalise: Callable[[str], str]) -> int | None:
    said = said.strip("*$ \t\r\n")[:LONGEST_ANSWER]
    if letter := _LETTER.match(said):
        index, rest = string.ascii_uppercase.index(letter[1].upper()), said[letter.end() :].partition("\n")[0]
        own = options[index] if index < len(options) else ""
        if _REASON.match(rest) or (own and rest.strip().casefold().startswith(own.casefold())):
            others = re.findall(r"(?:^[\W_]*|\b(?:or|and|maybe)\W+|\()([A-Z])(?![\w']| [a-z])", rest.replace(own, ""))
            return index if set(others) <= {letter[1].upper()} else None
    named = [index for index, option in enumerate(options) if normalise(option) == normalise(said)]
    exact = [index for index in named if options[index].strip() == said.rstrip(".")] or named
    return exact[0] if len(exact) == 1 else None


def _announced(announcement: re.Pattern, text: str) -> str | None:
    """The rest of the line after the last announcement, or else the next line."""
    *before, last = announcement.split(text)
    return last.strip("*: \t\r\n").partition("\n")[0][:LONGEST_ANSWER] if before else None


def _plain(boxed: str) -> str:
    return re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", boxed)


def _stated(line: str) -> str:
    """The answer on the rest of a line that announces one: a formula, or the number in a sentence."""
    formulas, at = [], 0
    while formula := _FORMULA.match(line, at):
        formulas.append(_content(formula))
        joint = re.compile(r"\s*(?:,|,? ?(?:and|or)\b)\s*").match(line, formula.end())
        if joint is None:
            break
        at = joint.end()
    if formulas:
        return listed(formulas)
    # Up to the next sentence or the first word after a value: "84, counting both" and "18 apples" state a number.
    sentence = re.split(r"(?<=[\w)}%*])\.\s+(?=[A-Z])(?!Or\b)", line, maxsplit=1)[0]
    value = re.split(r"(?<=[\d)}%*])[.,;]?\s+(?!million|billion|thousand|or\b)[A-Za-z]{2,}\b", sentence, maxsplit=1)[0]
    if (hedge := _CANDIDATES.search(sentence)) and hedge.start() < len(value):
        return _candidates(sentence, hedge)
    value = value.strip("*. \r")
    return _closing_value(value) if re.search(r"(?<![\\\w])[A-Za-z]{2,}\s.*\d|\d.*=", value) else value


def _closing_value(text: str) -> str:
    """The text's last number, or the formula, the fraction or the hedge that it is the end of."""
    end = max(map(text.rfind, string.digits)) + 1
    start = max(end - LONGEST_ANSWER, text.rfind("\n\n", 0, end), 0)
    around = text[start : end + LONGEST_ANSWER // 4]
    for formula in _FORMULA.finditer(around):
        if formula.start() < end - start < formula.end():
            return _result(_content(formula))
    tail = text[max(end - 80, 0) : end]
    for hedge in _CANDIDATES.finditer(tail):
        if re.fullmatch(_VALUE, tail[hedge.end() :]):
            return _candidates(text[end - len(tail) : end + 1], hedge)
    if fraction := re.search(r"(?<![\w^√)}])-?\d{1,30}/\d{1,30}\Z|-?\\d?frac\{\d{1,30}\}\{\d{1,30}\Z", tail):
        return fraction[0] + "}" * ("frac" in fraction[0])
    if area := re.search(rf"({_VALUE}) ?[a-z]{{1,4}}\^\{{?[23]\Z", tail) if " " in tail[-12:] else None:
        return area[1] if " " in area[0] else area[0]
    word = tail.rpartition(" ")[2] + re.split(r"[\s,;]", text[end : end + 40], maxsplit=1)[0].rstrip(".*")
    if re.search(r"[\^√π]|sqrt|\\[a-z]+\{|\\pi", word) and "\\text" not in word and "circ" not in word:
        return word.rpartition("=")[2].strip("$*")
    number = final_number(re.sub(r"(?<![\w)])-\\?\$", "-", text[start : end + 1]))
    return "" if number is None else format(number, "f")


def _candidates(text: str, hedge: re.Match) -> str:
    other = re.compile(_VALUE).match(text, hedge.end())
    return listed(value.rstrip(",") for value in (hedge[1], other[0] if other else ""))


def _content(formula: re.Match) -> str:
    return next(group for group in formula.groups() if group)


def _result(formula: str) -> str:
    """Of a calculation such as 3 + 4 = 7, its last side. Any other formula stays whole."""
    *before, last = re.split(r"(?<![<>!])=|\\approx", formula)
    is_calculation = before and not re.search(r"(?<![\\A-Za-z])[A-Za-z]", re.sub(r"\\text\{[^{}]*\}", "", before[-1]))
    return (last if is_calculation else formula).strip().rstrip(".,")
