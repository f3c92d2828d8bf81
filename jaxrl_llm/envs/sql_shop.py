"""Questions about a small made-up SQLite database."""

import contextlib
import functools
import os
import random
import sqlite3
import tempfile
from pathlib import Path

from jaxrl_llm.data import Example, to_examples
from jaxrl_llm.envs.base import check_difficulty, is_held_out

_TABLES = {"products": ("price", "stock"), "orders": ("quantity", "discount"), "shelves": ("height", "width")}
_SUMMARIES = {"MAX": "highest", "MIN": "lowest", "SUM": "total"}


def shop(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: write SQL for a sum or an extreme under `difficulty` conditions. The `database` is made in the
    user's cache.
    """
    check_difficulty("shop", difficulty, 2)
    rng, rows = random.Random(seed), list[dict[str, str]]()
    while len(rows) < count:
        (table, columns), (summary, word) = (rng.choice(list(x.items())) for x in (_TABLES, _SUMMARIES))
        asked, other = rng.sample(columns, 2)
        bounds = [(name, rng.randint(10, 60)) for name in (other, asked)[:difficulty]]
        said, written = (" and ".join(f"{name} {sign} {n}" for name, n in bounds) for sign in ("is over", ">"))
        if is_held_out(query := f"SELECT {summary}({asked}) FROM {table} WHERE {written}") == held_out:
            question = f"What is the {word} {asked} of the {table} whose {said}? Answer with an SQLite query."
            rows.append({"question": question, "answer": query, "database": str(_database())})
    return to_examples(rows)


@functools.cache
def _database() -> Path:
    file = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxrl_llm", "shop.sqlite")
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        rng, staged = random.Random(0), Path(scratch, file.name)
        with contextlib.closing(sqlite3.connect(staged)) as connection, connection:
            for table, (first, second) in _TABLES.items():
                connection.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {first} INTEGER, {second} INTEGER)")
                values = [(n, rng.randint(1, 99), rng.randint(1, 99)) for n in range(100)]
                connection.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", values)
        staged.replace(file)
    return file
