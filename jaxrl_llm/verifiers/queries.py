"""SQL, judged by what it returns."""

import collections
import functools
import re
from pathlib import Path
from typing import Any, Literal

from jaxrl_llm.errors import require
from jaxrl_llm.verifiers.answers import Grade, as_text
from jaxrl_llm.verifiers.databases import run_query
from jaxrl_llm.verifiers.reader import answer_part, has_blocks, last_code

Rows = list[tuple]
_TOKEN = re.compile(r"\w+|[^\w\s]")
_LONGEST_QUERY = 20_000


def sql(
    completion: str,
    answer: Any = None,
    query: str | None = None,
    database: str | None = None,
    db_id: str | None = None,
    *,
    path: str = "",
    credit: Literal["exact", "reasoning_sql", "think2sql", "paverl"] = "exact",
    timeout_s: float = 10.0,
) -> Grade:
    """Runs the response's last SQL block and the gold, `answer` or `query`, on a read-only SQLite database.

    That is the file `path`; or the column `database`, from the folder `path`; or Spider's `path/db_id/db_id.sqlite`.
    It is correct if the rows are the same, and in the same order if the gold orders them. Unscored if the gold fails.

    Args:
        credit: "exact" is 1 or 0. "think2sql" is 0.95 of the mean of cell precision, cell recall and the ratio of row
            counts, + 0.05 for format. "paverl" is 10 times the share of gold columns found, or 0.5 for a query that
            runs; unlike in its code, another number of rows finds none. "reasoning_sql" is 3 correct + 2 judge + runs
            + the overlaps in schema items and in bigrams + format. Its judge is here 1 if correct and else 0, and its
            weights are unconfirmed.
    """
    file = Path(path).expanduser()
    file /= database or (f"{db_id}/{db_id}.sqlite" if db_id and file.is_dir() else "")
    require(file.is_file(), f"There is no database at '{file}'. Give sql(path=...), or a column 'database'.")
    gold, said = (
        query or as_text(answer) or "",
        (last_code(completion, "sql") or answer_part(completion)).strip(),
    )
    if (expected := _gold_rows(file, file.stat().st_mtime_ns, gold, timeout_s)) is None:
        return None
    said = said if len(said) <= _LONGEST_QUERY else ""
    rows, form = run_query(file, said, timeout_s), float(has_blocks(completion, "think", "answer"))
    arrange: Any = list if _is_ordered(gold) else collections.Counter
    correct = float(rows is not None and arrange(_rounded(rows, 9)) == arrange(_rounded(expected, 9)))
    if credit == "think2sql":
        reward = 0.95 * (0 if rows is None else _cell_match(rows, expected)) + 0.05 * form
    elif credit == "paverl":
        reward = 0 if rows is None or len(said) < 16 else 10 * _column_match(rows, expected) or 0.5
    elif credit == "reasoning_sql":
        overlaps = (_jaccard(items(said), items(gold)) for items in (_schema_items, _bigrams))
        reward = 5 * correct + (rows is not None) + sum(overlaps) + form
    else:
        reward = correct
    return {"reward": reward, "correct": correct, "runs": float(rows is not None)}


@functools.lru_cache(maxsize=8)
def _gold_rows(file: Path, modified: int, gold: str, timeout_s: float) -> Rows | None:
    return run_query(file, gold, timeout_s)


def _parsed(query: str) -> Any:
    import sqlglot

    try:
        return sqlglot.parse_one(query, dialect="sqlite") if re.match(r"(?i)\s*(select|with)\b", query) else None
    except (sqlglot.errors.SqlglotError, RecursionError):
        return None


def _is_ordered(query: str) -> bool:
    return "order" in query.lower() and (tree := _parsed(query)) is not None and bool(tree.args.get("order"))


def _schema_items(query: str) -> set[str]:
    nodes = tree.walk() if (tree := _parsed(query)) is not None else ()
    return {f"{node.key} {node.name.lower()}" for node in nodes if node.key in ("table", "column")}


def _bigrams(query: str) -> set[tuple[str, str]]:
    tokens = _TOKEN.findall(query.lower().rstrip("; \n"))
    return set(zip(tokens, tokens[1:], strict=False))  # noqa: RUF007


def _jaccard(first: set, second: set) -> float:
    return len(first & second) / len(first | second) if first | second else 1.0


def _rounded(rows: Rows, digits: int) -> Rows:
    """The order of a sum may change a float's last digits."""
    return [tuple(round(cell, digits) if isinstance(cell, float) else cell for cell in row) for row in rows]


def _cell_match(rows: Rows, expected: Rows) -> float:
    if not rows or not expected:
        return float(rows == expected)
    said, gold = ({cell for row in _rounded(table, 9) for cell in row} for table in (rows, expected))
    fewer, more = sorted((len(rows), len(expected)))
    return (len(said & gold) / len(said) + len(said & gold) / len(gold) + fewer / more) / 3


def _column_match(rows: Rows, expected: Rows) -> float:
    if not rows or not expected:
        return float(rows == expected)
    said, gold = (
        collections.Counter(
            frozenset(collections.Counter(column).items()) for column in zip(*_rounded(table, 3), strict=True)
        )
        for table in (rows, expected)
    )
    return (said & gold).total() / gold.total()
