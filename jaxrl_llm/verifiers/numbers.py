"""The last number in a text.

A number is a run of digits, which may hold thousands commas (a comma between a digit and exactly three digits) and a
decimal point. It may start with the point. A minus before it counts unless it follows a letter, digit or closing
bracket, as in "10-3". With two points, as in "1.2.3", it is no number. Values are compared exactly, digit by digit.
"""

import re
from decimal import Decimal

MINUS = "\N{MINUS SIGN}"
DECORATION = " $%"
_NUMBER = re.compile(rf"((?<![A-Za-z0-9)])[-{MINUS}])?((?:(?<![A-Za-z0-9.])\.)?\d+(?:,\d{{3}}(?!\d)|\.\d+)*)", re.ASCII)


def final_number(text: str) -> Decimal | None:
    matches = _NUMBER.findall(text)
    if not matches or matches[-1][1].count(".") > 1:
        return None
    sign, digits = matches[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def whole_number(text: str) -> Decimal | None:
    """The value of a text that is one number and no more, but for spaces and dollar or percent signs."""
    return final_number(text) if _NUMBER.fullmatch(text.strip(DECORATION)) else None
