"""What a curriculum chooses from."""

import collections
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxrl_llm.data import Dataset, Example
from jaxrl_llm.data.disk_list import View
from jaxrl_llm.errors import UserError, require

T = TypeVar("T")

_USUAL_COLUMNS = ("category", "difficulty", "level", "data_source")
_MOST_LOGGED = 32
_lock = threading.RLock()


class Categories(NamedTuple):
    """Numbers come in rising order, and texts after them in alphabetical order."""

    names: tuple[str, ...]
    of_row: np.ndarray
    members: Sequence[np.ndarray]

    def drawn(self, chances: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
        """`count` times: a category by its chance, and then any of its rows."""
        chosen = random.choice(len(self.names), count, p=chances.astype(float) / chances.sum(dtype=float))
        return np.array([self.members[k][random.randint(len(self.members[k]))] for k in chosen])

    def shares(self, chances: np.ndarray) -> dict[str, float]:
        """As metrics, if there are few enough to read."""
        named = zip(self.names, chances / chances.sum(), strict=True)
        return {f"share/{name}": x for name, x in named} if len(self.names) <= _MOST_LOGGED else {}


@dataclass(frozen=True, eq=False)
class Syllabus:
    """The data that a curriculum chooses from, and how many rows it is to choose."""

    dataset: Dataset
    count: int
    """How many rows a draw has."""
    seed: int | None = 0
    """None leaves the `usual` order unshuffled."""
    _tables: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.dataset)

    def examples(self, rows: Any) -> Sequence[Example]:
        """The data's examples, each read when it is asked for."""
        return View(self.dataset.examples.__getitem__, rows)

    def random(self, draw: int) -> np.random.RandomState:
        """A random generator that depends only on the seed and on the number of the draw."""
        return np.random.RandomState([self.seed or 0, draw, 1])

    def usual(self, draw: int) -> list[int]:
        """The rows that a run without a curriculum would draw."""
        return self.dataset.indices(draw, self.count, self.seed)

    def table(self, key: Any, make: Callable[[], T]) -> T:
        """The result of `make()`, which must depend on the data alone. It is worked out once for each `key`."""
        with _lock:
            if key not in self._tables:
                self._tables[key] = make()
            return self._tables[key]

    def categories(self, by: str = "", optional: bool = False) -> Categories:
        """The data's rows, grouped by their value in a column. `a.b` names an entry of the column `a`.

        By default they are the parts of a mixture, or else go by `category`, `difficulty`, `level` or `data_source`.
        If they are `optional`, data that has none of those is one category.
        """
        return self.table(("categories", by, optional), lambda: _categories(self.dataset.examples, by, optional))


def column(example: Example, name: str) -> Any:
    """A row's value, with dots between the names of nested entries; None if it has none."""
    found: Any = example.columns
    for key in [name] if name in found else name.split("."):
        found = found.get(key) if hasattr(found, "get") else None
    return found


def _categories(examples: Sequence[Example], by: str, optional: bool) -> Categories:
    first = examples[0]
    if not by and not first.share:
        by = next((name for name in _USUAL_COLUMNS if column(first, name) is not None), "")
        if optional and not by:
            return Categories(("all",), np.zeros(len(examples), np.int32), [np.arange(len(examples))])
        require(
            bool(by),
            f"This curriculum needs categories, but the data has only the columns {sorted(first.columns)}. Name one "
            "as `by`, give data.path a mixture, or for a built-in task set data.task_settings='{easiest: 1}'.",
        )
    rows = collections.defaultdict(list)
    for row, example in enumerate(examples):
        value = column(example, by) if by else example.share and example.share.part
        if not isinstance(value, str | int | float) or value != value:
            raise UserError(
                f"{example.place}: the category '{by}' must be a text or a number, but it is {value!r:.60}. The row's "
                f"columns are {sorted(example.columns)}."
            )
        rows[_rank(value)].append(row)
    ranks, of_row = sorted(rows), np.zeros(len(examples), np.int32)
    for number, rank in enumerate(ranks):
        of_row[rows[rank]] = number
    names = tuple(text or f"{number:.12g}" for _, number, text in ranks)
    return Categories(names, of_row, [np.array(rows[rank]) for rank in ranks])


def _rank(value: str | float) -> tuple[bool, float, str]:
    """A number that a CSV file gave as text still counts as one."""
    try:
        return (False, number, "") if np.isfinite(number := float(value)) else (True, 0.0, str(value))
    except ValueError:
        return True, 0.0, str(value)
