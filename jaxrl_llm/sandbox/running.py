"""One program, watched until it ends or breaks a limit."""

import contextlib
import enum
import functools
import math
import os
import selectors
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from jaxrl_llm.errors import require
from jaxrl_llm.sandbox import isolation

_WATCH_EVERY_S = 0.1
_OWN_PROCESSES = 2  # bubblewrap's.


class Ending(enum.Enum):
    """How a program in the sandbox came to its end."""

    EXITED = enum.auto()
    TIME_LIMIT = enum.auto()
    MEMORY_LIMIT = enum.auto()
    """Of all its processes together. A single one is refused the memory instead."""
    OUTPUT_LIMIT = enum.auto()
    PROCESS_LIMIT = enum.auto()
    BROKEN = enum.auto()
    """The sandbox failed, which says nothing about the program."""


@dataclass(frozen=True)
class Result:
    """What a program in the sandbox printed, and how it ended."""

    ending: Ending
    status: int
    stdout: str
    stderr: str

    @property
    def succeeded(self) -> bool:
        """Whether the program exited by itself, with the status 0."""
        return self.ending is Ending.EXITED and self.status == 0


@dataclass(frozen=True)
class Sandbox:
    """Runs untrusted programs. They have no network and none of the user's files or variables, and can read the
    system's and Python's files.
    """

    timeout_s: float = 10.0
    memory_mb: int = 1024
    output_kb: int = 1024
    processes: int = 32
    """Threads count too."""
    disk_mb: int = 64
    """For each of its folder, /tmp and /dev/shm, which are in memory and vanish with it."""
    readable: Sequence[str] = ()
    """More paths to show it, such as a toolchain's. Their `bin` folders join its PATH."""
    reserves_addresses: bool = False
    """For runtimes such as Java's, Go's and Node's: address space that is only reserved is then not limited."""
    unsafe_without_isolation: bool = False
    """Does without bubblewrap. The program can then do all that the user can; the limits are only watched."""

    def __post_init__(self) -> None:
        for name in ("timeout_s", "memory_mb", "output_kb", "processes", "disk_mb"):
            require(0 < getattr(self, name) < math.inf, f"The sandbox's {name} must be above 0, and finite.")
        require(not isinstance(self.readable, str), "`readable` must be a list of paths.")
        vars(self)["readable"] = tuple(os.path.abspath(os.path.expanduser(path)) for path in self.readable)
        for path in self.readable:
            require(os.path.exists(path), f"The sandbox is to read {path}, which does not exist. Check the path.")

    @functools.cache  # noqa: B019
    def check(self, *programs: str) -> None:
        """Refuses if the sandbox does not work here, or lacks one of `programs`."""
        if not self.unsafe_without_isolation:
            isolation.check()
        for program in programs:
            found = shutil.which(program, path=isolation.environment("", self.readable)["PATH"])
            is_seen = bool(found) and (self.unsafe_without_isolation or self.run(["test", "-x", str(found)]).succeeded)
            require(is_seen, f"The sandbox has no program '{program}'. Install it, or add its folder to `readable`.")

    def run(
        self,
        command: Sequence[str],
        files: Mapping[str, str] | None = None,
        stdin: str = "",
        channel: socket.socket | None = None,
    ) -> Result:
        """Runs `command` in a new folder that holds `files`. Nothing that it starts outlives it.

        Args:
            channel: is handed over as its standard input, in place of `stdin`, and closed here.
        """
        with contextlib.ExitStack() as held:
            source = held.enter_context(channel) if channel else held.enter_context(_holding(stdin))
            report, home, prefix, passed = held.enter_context(_holding("")), isolation.WORK, [], []
            require(all(name == Path(name).name for name in files or ()), "A sandbox's files need plain names.")
            if self.unsafe_without_isolation:
                home = held.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                for name, text in (files or {}).items():
                    Path(home, name).write_bytes(text.encode(errors="replace"))
            else:
                copies = {name: held.enter_context(_holding(text)).fileno() for name, text in (files or {}).items()}
                prefix = isolation.isolated(copies, self.readable, self.disk_mb * 2**20, report.fileno())
                passed = [*copies.values(), report.fileno()]
            process = subprocess.Popen(
                [*prefix, *self._limits(), *command],
                stdin=source.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=home if self.unsafe_without_isolation else "/",
                env=isolation.environment(home, self.readable),
                pass_fds=passed,
                start_new_session=True,
            )
            source.close()
            with process:
                try:
                    ending, output = self._watch(process)
                finally:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
            report.seek(0)
            if prefix and ending is Ending.EXITED and b"exit-code" not in report.read():
                ending = Ending.BROKEN
            return Result(ending, process.returncode, *(text.decode(errors="replace") for text in output))

    def _limits(self) -> list[str]:
        if self.unsafe_without_isolation and shutil.which("prlimit") is None:
            return []
        limits = {"data" if self.reserves_addresses else "as": self.memory_mb * 2**20, "fsize": self.disk_mb * 2**20}
        limits |= {"core": 0, "nofile": 64} | ({} if self.unsafe_without_isolation else {"nproc": self.processes + 1})
        return ["prlimit", *(f"--{name}={value}" for name, value in limits.items()), "--"]

    def _watch(self, process: subprocess.Popen) -> tuple[Ending, list[bytearray]]:
        output, start = [bytearray(), bytearray()], time.monotonic()
        due = start + _WATCH_EVERY_S
        with selectors.DefaultSelector() as selector:
            for pipe, text in zip((process.stdout, process.stderr), output, strict=True):
                selector.register(pipe, selectors.EVENT_READ, text)  # type: ignore[arg-type]
            while True:
                has_exited = process.poll() is not None
                ready = selector.select(0 if has_exited else _WATCH_EVERY_S if selector.get_map() else 0.002)
                for key, _ in ready:
                    key.data.extend(piece := os.read(key.fd, 2**16))
                    if not piece:
                        selector.unregister(key.fileobj)
                if sum(map(len, output)) > self.output_kb * 1024:
                    return Ending.OUTPUT_LIMIT, output
                if has_exited and not ready:
                    return Ending.EXITED, output
                if (now := time.monotonic()) > start + self.timeout_s:
                    return Ending.TIME_LIMIT, output
                if now > due and not has_exited:
                    due = now + _WATCH_EVERY_S
                    if ending := self._overuse(process.pid):
                        return ending, output

    def _overuse(self, pid: int) -> Ending | None:
        count = memory = 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            for member in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    usage = member.memory_info()
                    count, memory = count + 1, memory + usage.rss - getattr(usage, "shared", 0)
            if self._overfills(root):
                return Ending.MEMORY_LIMIT
        if count > self.processes + _OWN_PROCESSES + 1:
            return Ending.PROCESS_LIMIT
        return Ending.MEMORY_LIMIT if memory > self.memory_mb * 2**20 else None

    def _overfills(self, root: psutil.Process) -> bool:
        """Where bubblewrap cannot limit the folders, which are in memory, they are watched instead."""
        if self.unsafe_without_isolation or isolation.limits_folders():
            return False
        for member in root.children():
            with contextlib.suppress(OSError):
                inside = f"/proc/{member.pid}/root"
                if os.path.isdir(inside + isolation.WORK):
                    folders = (os.statvfs(inside + folder) for folder in isolation.WRITABLE)
                    return any((x.f_blocks - x.f_bfree) * x.f_frsize > self.disk_mb * 2**20 for x in folders)
        return False


def _holding(text: str) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file
