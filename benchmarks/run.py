"""Times GRPO steps of jaxrl_llm, TRL and Tunix in turn on this machine's CPU, and prints a Markdown table."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import environments, table
from benchmarks.environments import BENCH, ROOT, SIDES
from benchmarks.measure import measure
from benchmarks.workloads import MODEL, WORKLOADS, Workload, examples

# Ours runs between the peers, so that a drift in the machine's speed does not fall on one side alone.
ORDER = (("ours", "cold"), ("trl", "cold"), ("ours", "warm"), ("tunix", "cold"))


class Turn(NamedTuple):
    side: str
    cache: str
    steps: int
    untimed: int = 1
    """So many of the first steps pay for compilation."""


# One timed step of each side. TRL compiles nothing, and its first step is no slower than its later ones.
BRIEF = (Turn("ours", "cold", 2), Turn("trl", "cold", 1, untimed=0), Turn("tunix", "cold", 2))


def turns(workload: Workload, sides: list[str], warm_peers: bool, brief: bool) -> list[Turn]:
    planned = list(BRIEF) if brief else [Turn(side, cache, workload.steps) for side, cache in ORDER]
    if warm_peers:
        planned.append(Turn("tunix", "warm", 1))
    return [turn for turn in planned if turn.side in sides]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--dtype", nargs="+", choices=("float32", "bfloat16"), help="default: those that the CPU has")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--output", type=Path, default=BENCH / "results.json", help="saved after every side")
    parser.add_argument("--warm-peers", action="store_true", help="also time Tunix's first step with a warm cache")
    parser.add_argument("--brief", action="store_true", help="time only one step of each side")
    args = parser.parse_args()
    args.dtype = args.dtype or ["float32", *(["bfloat16"] if machine()["bfloat16_instructions"] else [])]
    args.cases = [
        (WORKLOADS[name], dtype) for name in args.workload for dtype in WORKLOADS[name].dtypes if dtype in args.dtype
    ]
    if not args.cases:
        parser.error(f"none of {args.workload} is defined for {args.dtype}")
    try:
        for workload, _ in args.cases:
            examples(workload)
    except FileNotFoundError as error:
        parser.error(str(error))
    return args


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    description = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"^model name\s*: (.+)$", description, re.MULTILINE)
    return {
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "bfloat16_instructions": "bf16" in description if description else None,
        "memory_gb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9,
    }


def matmul_gflops(dtypes: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.matmul", *dtypes]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environments.variables()))


def take_turn(turn: Turn, python: str, workload: Workload, dtype: str, caches: Path, logs: Path) -> dict[str, Any]:
    side = SIDES[turn.side]
    command = [python, "-m", side.module, "--workload", workload.name, "--dtype", dtype]
    command += ["--cache", str(caches / side.name), "--steps", str(turn.steps)]
    log = logs / f"{workload.name}-{dtype}-{side.name}-{turn.cache}.log"
    return measure(command, environments.variables(), turn.steps, log)


def save(results: dict[str, Any], path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def main() -> int:
    args = parse_arguments()
    logs = BENCH / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)

    pythons, not_installed = {}, {}
    for name in args.sides:
        try:
            pythons[name] = environments.interpreter(SIDES[name])
        except (OSError, subprocess.CalledProcessError) as error:
            not_installed[name] = f"not installed: {error}"
    results: dict[str, Any] = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": MODEL,
        "machine": machine(),
        "versions": {name: environments.versions(SIDES[name], python) for name, python in pythons.items()},
        "variables": environments.VARIABLES,
        "matmul_gflops": matmul_gflops(sorted({dtype for _, dtype in args.cases})) if "ours" in args.sides else {},
        "runs": [],
    }

    print(f"Each side's output goes to {logs}", file=sys.stderr)
    for workload, dtype in args.cases:
        with tempfile.TemporaryDirectory(prefix="cache-", dir=BENCH) as caches:
            for turn in turns(workload, args.sides, args.warm_peers, args.brief):
                print(f"{workload.name}, {dtype}: {turn.side}, {turn.cache}", file=sys.stderr)
                if turn.side in not_installed:
                    outcome = {"error": not_installed[turn.side], "steps": []}
                else:
                    outcome = take_turn(turn, pythons[turn.side], workload, dtype, Path(caches), logs)
                if outcome["error"]:
                    print(f"  failed: {outcome['error']}", file=sys.stderr)
                case = {"workload": workload.name, "dtype": dtype, "side": turn.side, "cache": turn.cache}
                results["runs"].append({**case, **outcome, "untimed": turn.untimed})
                save(results, args.output)
    print(table.markdown(results))
    return int(any(run["error"] for run in results["runs"]))


if __name__ == "__main__":
    sys.exit(main())
