"""Text files as people save them, and the limits on a row."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from jaxrl_llm.errors import UserError

Rows: TypeAlias = Iterator[tuple[str, dict[str, Any]]]
"""Each row after its place, such as "FILE, line N"."""

LONGEST_ROW = 2**24
DEEPEST_ROW = 64
BYTE_ORDER_MARK = "\ufeff"


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """In UTF-8, -16 or -32, compressed by gzip or not. Undecodable bytes are let through, for `check_text` to place."""
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = json.detect_encoding(raw.peek(4)[:4])
            yield io.TextIOWrapper(raw, encoding, errors="surrogateescape" if "8" in encoding else "surrogatepass")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise UserError(f"{path} is damaged or cut off ({error}). Copy it again.") from None


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}, line {number}")
        check_text(line, f"{path}, line {number}")
        yield line.lstrip(BYTE_ORDER_MARK)


def check_text(text: str, place: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{place}: the text is not valid Unicode. Save the file as UTF-8; Excel calls that 'CSV UTF-8'."
        ) from None


def too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is over the limit of {LONGEST_ROW:,} characters. Shorten or remove it.")


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: the row is nested over the limit of {DEEPEST_ROW} levels. Flatten or remove it.")
