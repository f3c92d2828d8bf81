"""`benchmarks.accelerator` on a CPU, with its tiny workload and transformers as the peer."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.accelerator.workload import WORKLOADS
from jaxrl_llm.plan.shapes import KNOWN


def run(*flags):
    command = [sys.executable, "-m", "benchmarks.accelerator", "--workload=tiny", *flags]
    quick = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.run(command, env=os.environ | quick, capture_output=True, text=True)


@pytest.mark.repeated
def test_both_sides_sample_the_forced_lengths_and_all_checks_hold():
    done, lengths = run("--minutes=20"), WORKLOADS["tiny"].lengths()
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    tokens = re.findall(r"^(\w+) +whole step .*\((\d+) in", done.stdout, re.MULTILINE)
    assert tokens == [("ours", str(lengths.sum())), ("peer", str(lengths[:2].sum()))]
    assert re.findall(r"law (\d).* ok:", done.stdout) == list("12345")
    assert len(re.findall(r"kernels.* ok:", done.stdout)) == 2


def test_a_part_that_runs_out_of_time_is_named():
    done = run("--parts=ours", "--minutes=0.001")
    assert done.returncode == 1
    assert "STOPPED; run it alone with --parts ours" in done.stdout


def test_the_real_workload_has_the_shapes_of_qwen3_1_7b():
    assert WORKLOADS["qwen3_1_7b"].model == KNOWN["Qwen/Qwen3-1.7B"]
