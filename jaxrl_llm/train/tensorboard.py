"""TensorBoard's events."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

_FLUSH_S = 10


class Board:
    """Goes on after `step`, and has TensorBoard forget any later one.

    It writes in the caller's thread. `SummaryWriter` has a thread of its own, which a full disk ends, and then the next
    write waits for ever.
    """

    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(exist_ok=True)
        # The name has the time to the second, which two short stages can share.
        self._writer, self._flushed_at = EventsWriter(str(folder / "events"), f".{step:09d}"), -math.inf
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=x) for name, x in scalars.items() if math.isfinite(x)]
        self._write(Event(step=step, summary=Summary(value=values)))

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write_event(event)
        if time.monotonic() - self._flushed_at > _FLUSH_S:
            self._writer.flush()
            self._flushed_at = time.monotonic()
