"""CSV, TSV, workbooks and Parquet, a row at a time."""

import csv
import datetime
import itertools
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from jaxrl_llm.data import arrow, text_files
from jaxrl_llm.data.doubts import Doubts
from jaxrl_llm.data.layouts import CHAT_COLUMNS
from jaxrl_llm.data.messages import as_messages
from jaxrl_llm.data.text_files import LONGEST_ROW, Rows
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.verifiers.answers import as_text, structured

_LINES_BEFORE_HEADER = 20
_LISTS = ("responses", "rewards", "completions", "labels", "images", "videos")
_NUMBERS = ("reward", "label", "score_chosen", "score_rejected", "chosen_score", "rejected_score")
_NO_HEADER = "no header has a column 'prompt', 'question' or 'problem'"
_ADD_HEADER = "Add a header, or name the column, as in data.columns=question=NAME."
_log = logging.getLogger(__name__)


def delimited(file: TextIO, path: Path, known: Collection[str]) -> Rows:
    """The header is the first line that has one of the `known` columns between commas, semicolons, tabs or bars."""
    lines = text_files.lines_of(file, path)
    start = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    if not "".join(start).strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    skipped, delimiter, header = _find_header(start, known, path)
    _check_names(header, f"{path}, line {skipped}")
    rest, copy = itertools.tee(itertools.chain(start[skipped:], lines))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    doubts = Doubts(header, start[skipped - 1], delimiter)
    width = max(index for index, name in enumerate(header) if name) + 1
    while True:
        before = reader.line_num
        place = f"{path}, line {skipped + before + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            advice = "A cell that starts with a quote must end with one, and double those within it."
            raise (
                text_files.too_long(place) if "limit" in str(error) else UserError(f"{place}: {error}. {advice}")
            ) from None
        if cells is None:
            return
        written = list(itertools.islice(copy, reader.line_num - before))
        bare = [cell.strip() for cell in cells]
        require(
            not any(bare[width:]),
            f"{place}: more cells than the {width} columns. Quote a cell that holds '{delimiter}'.",
        )
        if any(bare) and bare not in (header, ["```"]):
            row = _row(header, (_as_quoted(cell, written) for cell in cells))
            doubts.check(row, bare, written, place)
            yield place, row


def workbook(path: Path, known: Collection[str]) -> Rows:
    """The first sheet that has a header with one of the `known` columns."""
    import python_calamine

    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise UserError(
            f"{path} is not a workbook that can be read ({error}). If it is an archive, unpack it."
        ) from None
    headers = {name: found for name, cells in sheets.items() if (found := _sheet_header(cells, known))}
    require(bool(headers), f"{path}: {_NO_HEADER}. {_ADD_HEADER}")
    name, *others = headers
    if others:
        _log.warning("%s: only the sheet %r is read, and not %s. Save each as a file of its own.", path, name, others)
    skipped, header = headers[name]
    _check_names(header, f"{path}, row {skipped}")
    doubts = Doubts(header)
    for number, values in enumerate(sheets[name][skipped:], skipped + 1):
        place = f"{path}, row {number}"
        cells = list(map(_shown, values))
        if any(cell.strip() for cell in cells) and cells != header:
            row = _row(header, cells)
            doubts.check_dates(row, [_shown(x) for x in values if isinstance(x, datetime.date)], place)
            yield place, row


def parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(256, use_threads=False):
                for index in range(len(batch)) if batch.nbytes > LONGEST_ROW else ():
                    if batch.slice(index, 1).nbytes > LONGEST_ROW:
                        raise text_files.too_long(f"{path}, row {number + index + 1}")
                for row in arrow.rows_of(batch):
                    number += 1
                    if any(value is not None for value in row.values()):
                        yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}, row {number + 1}: not valid Parquet ({error}). Copy the file again.") from None


def _find_header(lines: list[str], known: Collection[str], path: Path) -> tuple[int, str, list[str]]:
    delimiters = "\t,;|" if ".tsv" in path.suffixes else ",;\t|"

    def candidates() -> Iterator[tuple[int, str, list[str]]]:
        for (number, line), delimiter in itertools.product(enumerate(lines, 1), delimiters):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            yield number, delimiter, [cell.strip() for cell in cells]

    found = max(candidates(), key=lambda candidate: _likeness(candidate[2], known))
    if not _likeness(found[2], known):
        start = "".join(lines).strip()[:60]
        raise UserError(f"{path}, line 1: {_NO_HEADER}; the file starts with {start!r}. {_ADD_HEADER}")
    return found


def _sheet_header(rows: Sequence[Sequence[Any]], known: Collection[str]) -> tuple[int, list[str]] | None:
    """The number of the header's row, and its cells."""
    candidates = enumerate(([_shown(value).strip() for value in row] for row in rows[:_LINES_BEFORE_HEADER]), 1)
    found = max(candidates, key=lambda candidate: _likeness(candidate[1], known), default=None)
    return found if found and _likeness(found[1], known) else None


def _likeness(cells: list[str], known: Collection[str]) -> int:
    """How much a line looks like the header. A title such as "Question" has fewer cells than the header below it."""
    return min(sum(map(bool, cells)), 2) if any(cell.lower() in known for cell in cells) else 0


def _check_names(header: list[str], place: str) -> None:
    names = [name.lower() for name in header if name]
    require(len(names) == len({*names}), f"{place}: two columns have the same name. Rename one.")


def _as_quoted(cell: str, lines: list[str]) -> str:
    """White space at a cell's ends counts only within quotes."""
    bare = cell.strip()
    return cell if bare != cell and '"{}"'.format(cell.replace('"', '""')) in "".join(lines) else bare


def _shown(value: Any) -> str:
    """A workbook's cell as text. Like Excel, it shows 15 digits."""
    if isinstance(value, float):
        return as_text(float(f"{value:.15g}")) or ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _row(header: list[str], cells: Iterable[str]) -> dict[str, Any]:
    return {name: _cell(name, cell) for name, cell in itertools.zip_longest(header, cells) if name}


def _cell(name: str, text: str | None) -> Any:
    """Cells are text, but for those whose type a layout prescribes."""
    name = name.lower()
    if not (text and text.strip()):
        return None
    if name in _NUMBERS:
        try:
            return float(text) if math.isfinite(float(text)) else text
        except ValueError:
            return {"true": True, "false": False}.get(text.strip().lower(), structured(text))
    if name in _LISTS:
        return structured(text)
    return as_messages(text) if name in CHAT_COLUMNS else text
