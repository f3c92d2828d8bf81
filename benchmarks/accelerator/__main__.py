"""Runs the parts one after another, each in a process of its own so that it has the device's whole memory."""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.accelerator.workload import WORKLOADS, report
from jaxrl_llm.plan.slices import claim_gpu_memory

PARTS = ("ours", "checks", "peer")
OFFLINE = dict(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator")
    parser.add_argument("--workload", choices=WORKLOADS, default="qwen3_1_7b", help="'tiny' suits a CPU")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--minutes", type=float, default=7.8, help="a part that is still running then is stopped")
    given = parser.parse_args()
    claim_gpu_memory()
    deadline, status = time.monotonic() + 60 * given.minutes, 0
    for part in given.parts:
        command, start = [sys.executable, "-m", f"benchmarks.accelerator.{part}", given.workload], time.monotonic()
        try:
            done = subprocess.run(command, env=os.environ | OFFLINE, timeout=deadline - start)
            outcome = "FAILED" if done.returncode else "done"
        except subprocess.TimeoutExpired:
            outcome = f"STOPPED; run it alone with --parts {part}, or raise --minutes"
        report(part, f"after {time.monotonic() - start:.0f} s", outcome)
        status |= outcome != "done"
    return status


if __name__ == "__main__":
    sys.exit(main())
