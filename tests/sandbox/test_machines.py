"""The sandbox on machines unlike this one, and the processes that rewards leave behind."""

import os
import shutil
import signal
import site
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
TRIAL = """
from jaxrl_llm.sandbox import Sandbox, python_command
print(Sandbox().run(python_command("-c", "import json; print(json.dumps([6 * 7]))")).stdout.strip())
filling = "import time\\nfor n in range(8): open(f'/tmp/{n}', 'wb').write(bytes(2**20))\\ntime.sleep(2)"
print(Sandbox(disk_mb=2).run(python_command("-c", filling)).succeeded)
"""
HANGING = """
import os, subprocess, time
def hangs(completions, **columns):
    child = subprocess.Popen(["sleep", "120"])
    with open("pids.tmp", "w") as file:
        print(os.getpid(), child.pid, file=file)
    os.rename("pids.tmp", "pids")
    time.sleep(120)
"""


def trial(python, **variables):
    done = subprocess.run(
        [python, "-c", TRIAL], env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.split() == ["[42]", "False"], done.stderr


def test_bubblewrap_0_6_which_has_no_option_for_a_folders_size(bubblewrap, tmp_path):
    real = shutil.which("bwrap")
    (tmp_path / "bwrap").write_text(
        f'#!/bin/sh\n[ "$1" != --help ] || {{ {real} --help | grep -v -e --size; exit; }}\n'
        'for word; do [ "$word" != --size ] || { echo "bwrap: Unknown option --size" >&2; exit 1; }; done\n'
        f'exec {real} "$@"\n'
    )
    (tmp_path / "bwrap").chmod(0o755)
    trial(sys.executable, PATH=f"{tmp_path}:{os.environ['PATH']}")


@pytest.mark.slow
def test_an_environment_that_uv_has_made_from_a_linked_python(bubblewrap, tmp_path):
    (tmp_path / "linked").symlink_to(sys.base_prefix)  # uv links a minor version's name to its latest release.
    python = tmp_path / "linked" / "bin" / f"python3.{sys.version_info.minor}"
    options = ["--offline", "--no-config", "--no-cache", "--python", python]
    subprocess.run([sys.executable, "-m", "uv", "venv", *options, tmp_path / "venv"], check=True, capture_output=True)
    trial(tmp_path / "venv" / "bin" / "python", PYTHONPATH=":".join([str(ROOT), *site.getsitepackages()]))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
def test_a_hanging_reward_and_its_subprocesses_end_with_the_command(tmp_path, number):
    (tmp_path / "own.py").write_text(HANGING)
    (tmp_path / "a.jsonl").write_text('{"completion": "a"}')
    # A shell's background jobs ignore interrupts, and the command would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = subprocess.Popen(
        [sys.executable, "-m", "jaxrl_llm", "score", "a.jsonl", "--reward=own.py:hangs"], cwd=tmp_path
    )
    while not (tmp_path / "pids").exists():
        assert command.poll() is None
        time.sleep(0.05)
    processes = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
    command.send_signal(number)
    command.wait(30)
    assert [x for x in psutil.wait_procs(processes, 10)[1] if x.status() != psutil.STATUS_ZOMBIE] == []
