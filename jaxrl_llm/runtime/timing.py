"""How long the parts of a step take."""

import contextlib
import threading
import time
from collections.abc import Iterator

import jax


class Times(dict[str, float]):
    """Metrics named `time/NAME_s`."""

    @contextlib.contextmanager
    def of(self, name: str) -> Iterator[None]:
        """Adds the block's time to the metric for `name`, and marks the block in a profile."""
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation(name):
            yield
        self[f"time/{name}_s"] += time.perf_counter() - start

    def __missing__(self, name: str) -> float:
        return self.setdefault(name, 0.0)


class IdleTime:
    """Counts the seconds in which none of several threads is busy, from when the first was."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy = 0
        self._seconds = 0.0
        self._since: float | None = None

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def take(self) -> float:
        """The idle seconds since the last call."""
        self._count(0)
        with self._lock:
            seconds = self._seconds
            self._seconds = 0.0
        return seconds

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            if not self._busy and self._since is not None:
                self._seconds += now - self._since
            self._busy += change
            self._since = now
