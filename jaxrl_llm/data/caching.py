"""Keeping what was made of a large data set on disk, so that the next start need not make it again.

An entry is found by a digest of all that it was made from, the library's code included, so none is ever out of date.
Deleting the folder is always safe.
"""

import array
import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import pickle
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from jaxrl_llm.data.disk_list import View, spool
from jaxrl_llm.data.images import Image

T = TypeVar("T")

MOST_BYTES = 16 * 2**30
"""Beyond this the entries that were used longest ago are deleted."""

_LIBRARIES = ("jinja2", "numpy", "pyarrow", "python-calamine", "sentencepiece", "tokenizers")
_TRAILER = struct.Struct("<Q")
_logger = logging.getLogger("jaxrl_llm")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl_llm"


def digest(*parts: Any) -> str:
    """Of values whose `repr` says all about them."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derived_key(rows: Any, *settings: Any) -> str | None:
    """The key of what is made from `rows` with these settings alone. None unless the rows have a key themselves."""
    return digest(rows.key, *settings) if isinstance(rows, View) and rows.key else None


def cached_value(key: str | None, make: Callable[[], T]) -> T:
    """`make()`, or what it gave before under this key."""
    return cached(key, (make() for _ in range(1)))[0] if key else make()


def cached(key: str | None, items: Iterable[T]) -> View[T]:
    """The items, which must be lazy: if they were stored under `key` before, they are not asked for.

    What was logged while they were made is logged again. Items with images are not stored, since those have files of
    their own.
    """
    if key is None:
        return spool(items)
    path = cache_folder() / "data" / digest(key, _code_digest(), _logger.getEffectiveLevel())
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # It is absent, or a crash has cut it short.
        file: IO[bytes] = path.open("rb")
        ends, records = _index(file)
        for name, level, message in records:
            logging.getLogger(name).log(level, "%s", message)
        with contextlib.suppress(OSError):
            os.utime(path)
        return _view(file, ends, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=path.parent)
    except OSError:
        return spool(items)
    try:
        file = os.fdopen(handle, "w+b")
        ends, has_images = _write(file, items)
        if not has_images:
            os.replace(partial, path)
            _make_room(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    return _view(file, ends, None if has_images else key)


def _write(file: IO[bytes], items: Iterable[Any]) -> tuple[Sequence[int], bool]:
    """Writes the items, their index, and where that starts. Returns where each ends, and whether one has an image."""
    ends, has_images, mark = array.array("q", [0]), False, Image.__module__.encode()
    with _listening() as records:
        for data in map(pickle.dumps, items):
            ends.append(ends[-1] + file.write(data))
            has_images |= mark in data
    pickle.dump((ends, records), file)
    file.write(_TRAILER.pack(ends[-1]))
    file.flush()
    os.fsync(file.fileno())
    return ends, has_images


def _index(file: IO[bytes]) -> tuple[Sequence[int], list[tuple[str, int, str]]]:
    try:
        last = file.seek(-_TRAILER.size, os.SEEK_END)
        file.seek(min(*_TRAILER.unpack(file.read()), last))
        return pickle.load(file)
    except BaseException:
        file.close()
        raise


def _view(file: IO[bytes], ends: Sequence[int], key: str | None) -> View[Any]:
    def get(place: int) -> Any:
        return pickle.loads(os.pread(file.fileno(), ends[place + 1] - ends[place], ends[place]))

    weakref.finalize(get, file.close)
    return View(get, range(len(ends) - 1), key)


@contextlib.contextmanager
def _listening() -> Iterator[list[tuple[str, int, str]]]:
    """What this thread logs through the library's loggers: the logger's name, the level and the message."""
    records, thread = list[tuple[str, int, str]](), threading.get_ident()

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                records.append((record.name, record.levelno, record.getMessage()))
            if is_alone and logging.lastResort and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)

    listener, is_alone = Listener(), not _logger.hasHandlers()
    _logger.addHandler(listener)
    try:
        yield records
    finally:
        _logger.removeHandler(listener)


def _make_room(newest: Path) -> None:
    """A run that has a deleted entry open goes on reading it."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        total = 0
        for path in sorted(newest.parent.iterdir(), key=lambda x: -x.stat().st_mtime):
            total += path.stat().st_size
            if total > MOST_BYTES and not _is_recent(path, newest):
                path.unlink()


def _is_recent(path: Path, newest: Path) -> bool:
    """Whether it was used within the hour, and so may belong to the same run."""
    return newest.stat().st_mtime - path.stat().st_mtime < 3600


@functools.cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(*map(file_digest, sources), *map(importlib.metadata.version, _LIBRARIES))
