"""Rows of a table that can be read, but perhaps not as their author meant. Each kind of doubt is voiced once."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_llm.data.examples import answer_and_columns, gold_column
from jaxrl_llm.errors import require

_DECIMAL_COMMA = re.compile(r"-?[\d.\s]+,\d+")
_QUOTED = re.compile(r'"[^"]*"')
_log = logging.getLogger(__name__)


class Doubts:
    def __init__(self, header: Sequence[str], header_line: str = "", delimiter: str = "") -> None:
        self._header = header
        self._delimiter = delimiter
        self._separators = header_line.count(delimiter)
        self._is_spaced = ", " in header_line
        self._number_follows_gold: bool | None = None
        self._voiced: set[str] = set()

    def check(self, row: Mapping[str, Any], cells: Sequence[str], lines: Sequence[str], place: str) -> None:
        """`cells` are those of `row` in order, and `lines` are as the file has them."""
        self._check_quotes(lines, place)
        gold = answer_and_columns(row)[0] or ""
        if _DECIMAL_COMMA.fullmatch(gold):
            self._warn("%s: the answer %s is read with no decimal comma. If it has one, write a point.", place, gold)
        if self._delimiter == ",":
            self._check_commas(row, cells, lines, place)

    def check_dates(self, row: Mapping[str, Any], dates: Sequence[str], place: str) -> None:
        if (gold := answer_and_columns(row)[0]) in dates:
            message = "%s: the answer is the date %s. If a fraction was typed there, format the column as text."
            self._warn(message, place, gold)

    def _check_quotes(self, lines: Sequence[str], place: str) -> None:
        """A quote that is meant as a character opens a cell, which then takes in all rows up to the next quote."""
        if len(lines) < 2 or not self._separators or any(x.count(self._delimiter) != self._separators for x in lines):
            return
        message = (
            f"a quote opens a cell that takes in {len(lines) - 1} more lines, each of which looks like a row. "
            'If the quote is a part of the text, put the cell in quotes and write it as "".'
        )
        require(self._delimiter != "\t", f"{place}: {message}")
        if len(lines) > 2:
            self._warn("%s: %s", place, message)

    def _check_commas(self, row: Mapping[str, Any], cells: Sequence[str], lines: Sequence[str], place: str) -> None:
        """An unquoted comma shifts the cells, which no count shows if the row's last columns are left out."""
        advice = "If it belongs to one cell, put that cell in quotes."
        bare = _QUOTED.sub("", "".join(lines))
        if not self._is_spaced and (split := re.search(r"[^\s,]+, [^\s,]+", bare)) and re.search(r",[^\s,]", bare):
            self._warn("%s: the comma in %r is read as the end of a cell. %s", place, split[0], advice)
        if (key := gold_column(row)) not in self._header:
            return
        gold, following = [*cells[self._header.index(key) :], ""][:2]
        if self._number_follows_gold is None:
            self._number_follows_gold = following.isdecimal()
        is_odd = not self._number_follows_gold or re.fullmatch(r"0\d\d", following)
        if re.fullmatch(r"-?\d+", gold) and following.isdecimal() and is_odd:
            message = "%s: the answer is read as %s, and the %s after its comma as the next cell. %s"
            self._warn(message, place, gold, following, advice)

    def _warn(self, message: str, *values: Any) -> None:
        if message not in self._voiced:
            self._voiced.add(message)
            _log.warning(message, *values)
