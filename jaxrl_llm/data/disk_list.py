"""A long sequence that is kept on disk."""

import array
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")
_IN_MEMORY = 1024


class View(Sequence[T], Generic[T]):
    """`get(place)` for each of `places`, fetched when it is asked for. A `key` identifies its content in the cache."""

    def __init__(self, get: Callable[[int], T], places: Any, key: str | None = None) -> None:
        self.key = key
        self._get, self._places = get, places

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[T]:
        return map(self._get, self._places)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "View[T]": ...

    def __getitem__(self, index: int | slice) -> "T | View[T]":
        return View(self._get, self._places[index]) if isinstance(index, slice) else self._get(self._places[index])


def spool(items: Iterable[T]) -> View[T]:
    """All but the first items go to a temporary file, and take 8 bytes of memory each."""
    first: list[T] = []
    ends, file = array.array("q", [0]), tempfile.TemporaryFile()  # noqa: SIM115

    def get(place: int) -> T:
        if place < len(first):
            return first[place]
        start, end = ends[place - len(first)], ends[place - len(first) + 1]
        return pickle.loads(os.pread(file.fileno(), end - start, start))

    weakref.finalize(get, file.close)
    for item in items:
        if len(first) < _IN_MEMORY:
            first.append(item)
        else:
            ends.append(ends[-1] + file.write(pickle.dumps(item)))
    file.flush()
    return View(get, range(len(first) + len(ends) - 1))
