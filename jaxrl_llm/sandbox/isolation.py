"""What a sandboxed program can see: bubblewrap's command line."""

import functools
import os
import secrets
import shutil
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxrl_llm.errors import UserError

WORK = "/sandbox"
WRITABLE = (WORK, "/tmp", "/dev/shm")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_NAMESPACES = ("--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try")
_INSTALL = (
    "Install it with `sudo apt install bubblewrap` or `conda install -c conda-forge bubblewrap`. In a container, or on "
    "Ubuntu 24.04, also allow user namespaces. To run it with no protection instead, pass "
    "`sandbox=Sandbox(unsafe_without_isolation=True)`."
)


def python_command(*arguments: str) -> list[str]:
    """The command that runs this Python in the sandbox, with its installed packages and none of its settings."""
    return [os.path.realpath(sys.executable), "-s", "-B", *arguments]


def environment(home: str, readable: Sequence[str]) -> dict[str, str]:
    tools = [f"{path}/bin" for path in readable if Path(path, "bin").is_dir()]
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"], "1")
    return threads | {
        "PATH": ":".join([*tools, "/usr/local/bin", "/usr/bin", "/bin"]),
        "HOME": home,
        "TMPDIR": home,
        "LANG": "C.UTF-8",
        "PYTHONPATH": ":".join(site.getsitepackages()),
        "PYTHONHASHSEED": "0",
    }


def isolated(files: Mapping[str, int], readable: Sequence[str], disk_bytes: int, status: int) -> list[str]:
    """What goes before a command. `files` are descriptors to copy into `WORK`; `status` gets bubblewrap's report."""
    return _prefix(_changes_user(), files, readable, disk_bytes, ["--json-status-fd", str(status)])


def check() -> None:
    _changes_user()


@functools.cache
def limits_folders() -> bool:
    """Whether bubblewrap can limit a folder's size. It cannot before 0.7, and Ubuntu 22.04 has 0.6.1."""
    return (
        "--size" in subprocess.run([shutil.which("bwrap") or "bwrap", "--help"], capture_output=True, text=True).stdout
    )


@functools.cache
def _changes_user() -> bool:
    """The kernel's limit on processes does not bind root, so root gives each program a user id of its own if it can."""
    if shutil.which("bwrap") is None:
        raise UserError(f"Code that a model wrote runs only inside bubblewrap, which is not installed. {_INSTALL}")
    for changes_user in (True, False) if os.geteuid() == 0 else (False,):
        command = [*_prefix(changes_user, {}, (), 2**20, []), "prlimit", "--core=0", *python_command("-c", "")]
        tried = subprocess.run(command, capture_output=True, text=True, env=environment(WORK, ()))
        if tried.returncode == 0:
            return changes_user
    raise UserError(
        f"bubblewrap, in which a model's code runs, does not work here ({tried.stderr.strip()}). {_INSTALL}"
    )


def _prefix(
    changes_user: bool, files: Mapping[str, int], readable: Sequence[str], disk_bytes: int, more: list[str]
) -> list[str]:
    words = [
        shutil.which("bwrap") or "bwrap",
        *_NAMESPACES,
        "--die-with-parent",
        "--new-session",
        "--cap-drop",
        "ALL",
        *more,
    ]
    words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if changes_user else ["--unshare-user"]
    words += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for folder in WRITABLE:
        words += ["--perms", "1777", *["--size", str(disk_bytes)] * limits_folders(), "--tmpfs", folder]
    # In an environment made by uv the prefix is a link, and Python looks for its library beside the real program.
    libraries = (f"{prefix}/lib" for prefix in (os.path.realpath(sys.base_prefix), sys.base_prefix))
    python = python_command()[0], *libraries, *site.getsitepackages()
    for path in dict.fromkeys((*_SYSTEM, *python, *readable)):
        if (os.path.exists(path) or path in readable) and (path in _SYSTEM or not path.startswith("/usr/")):
            words += [word for parent in Path(path).parents[-2::-1] for word in ("--dir", str(parent))]
            words += ["--ro-bind", path, path]
    for name, descriptor in files.items():
        words += ["--perms", "0666", "--file", str(descriptor), f"{WORK}/{name}"]
    words += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORK]
    user = str(2**30 + secrets.randbelow(2**30))
    return words + ["setpriv", "--reuid", user, "--regid", user, "--clear-groups", "--inh-caps=-all"] * changes_user
