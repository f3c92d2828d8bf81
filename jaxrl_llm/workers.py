"""Worker processes for trusted functions that may hang or crash. They are no sandbox."""

import enum
import faulthandler
import functools
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from jaxrl_llm.errors import UserError, describe
from jaxrl_llm.importing import import_object

_START_TIMEOUT_S = 600.0
_GRACE_S = 10.0
_running: "weakref.WeakSet[_Worker]" = weakref.WeakSet()


class Failure(enum.Enum):
    TIMED_OUT = "overran its time limit"
    DIED = "died"


def cores() -> int:
    """How many checks to run at once."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 32)


def in_parallel(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """For functions that wait for other processes."""
    threads = ThreadPoolExecutor(cores())
    try:
        return list(threads.map(function, items))
    except KeyboardInterrupt:
        for worker in list(_running):  # The threads that wait for them then end.
            worker.kill()
        raise
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class WorkerPool:
    """Calls the function that `factory(*arguments)` returns, where `factory` is `module:name`.

    Starts workers as they are needed, and replaces one that dies or overruns. Safe to use from any thread.
    """

    def __init__(self, factory: str, arguments: Sequence[Any], timeout_s: float) -> None:
        self._setup, self._timeout_s = (factory, arguments, timeout_s), timeout_s
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def __call__(self, request: Any) -> Any:
        """The reply, or a `Failure`. If the function raises, so does this."""
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = _Worker(self._setup)
        try:
            reply = worker.ask(request, self._timeout_s)
        except KeyboardInterrupt:
            worker.stop()
            raise
        if isinstance(reply, Failure):
            worker.stop()
            return reply
        self._idle.put(worker)
        if isinstance(reply, UserError):
            raise reply
        return reply


class _Worker:
    def __init__(self, setup: tuple) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,  # Nothing is written to it. It closes when this process ends, however.
                stdout=2,  # The command's own output may be JSON.
                env=os.environ | {"JAX_PLATFORMS": "cpu"},  # The accelerators belong to the parent.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # It is spared the terminal's Ctrl-C, and ends with all that it started.
            )
        self.stop = weakref.finalize(self, _end, process, self._connection)
        self.kill = functools.partial(_kill, process)
        _running.add(self)
        if (reply := self.ask((sys.path, *setup), _START_TIMEOUT_S)) is not None:
            self.stop()
            raise (
                reply
                if isinstance(reply, UserError)
                else UserError(f"A worker for {setup[:2]} {reply.value} at its start.")
            )

    def ask(self, request: Any, timeout_s: float) -> Any:
        try:
            self._connection.send(request)
            return self._connection.recv() if self._connection.poll(timeout_s) else Failure.TIMED_OUT
        except (EOFError, OSError):
            return Failure.DIED


def _kill(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)


def _end(process: subprocess.Popen, connection: Connection) -> None:
    _kill(process)
    process.communicate()
    connection.close()


def serve(descriptor: int) -> None:
    """The worker's side."""
    os.set_inheritable(descriptor, False)
    # When the parent is gone, this ends the worker and all that it has started, even if the worker is stuck in C.
    os.posix_spawn("/bin/sh", ["sh", "-c", "read _; kill -KILL 0"], {})
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        sys.path[:], factory, arguments, timeout_s = connection.recv()
        function = _attempt(lambda: import_object(factory)(*arguments))
        connection.send(function if isinstance(function, UserError) else None)
        while True:
            request = connection.recv()
            faulthandler.dump_traceback_later(timeout_s + _GRACE_S, exit=True)  # In case the parent is stuck.
            reply = _attempt(function, request)
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            connection.send(reply)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except UserError as error:
        return UserError(str(error))
    except Exception as error:
        return UserError(f"A worker raised {describe(error)}.")
