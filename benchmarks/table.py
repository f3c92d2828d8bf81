"""Turns results into Markdown. `python -m benchmarks.table FILE` does so for a saved run."""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Run = dict[str, Any]

_COMPARISON = (
    "Workload",
    "Precision",
    "Side",
    "Step (s)",
    "Speed-up of ours",
    "Tokens a step",
    "First step done, cold (s)",
    "First step done, warm (s)",
    "Peak memory (GB)",
)
_OURS = (
    "Workload",
    "Precision",
    "Useful GFLOP/s",
    "Matmul GFLOP/s",
    "Share of matmul rate",
    "Responses skipped",
    "Host share of a step",
    "First step starts, warm (s)",
)


def markdown(results: dict[str, Any]) -> str:
    """A table of all sides, one of what only ours reports, and the failures. Failed runs enter no figure."""
    cases: dict[tuple[str, str], dict[str, list[Run]]] = {}
    failures = []
    for run in results["runs"]:
        finished = cases.setdefault((run["workload"], run["dtype"]), {}).setdefault(run["side"], [])
        if run["error"]:
            failures.append(f"- Failed: {run['side']}, {run['workload']}, {run['dtype']}: {run['error']}")
        else:
            finished.append(run)

    comparison, details = [], []
    for (workload, dtype), sides in cases.items():
        ours = sides.get("ours", [])
        ours_s = _median(ours, "seconds")
        for side, runs in sides.items():
            comparison.append((workload, dtype, side, *_comparison(runs, None if side == "ours" else ours_s)))
        if _timed(ours):
            details.append((workload, dtype, *_details(ours, results["matmul_gflops"].get(dtype))))
    machine = f"{results['machine']['cpu']}, {results['machine']['cores']} cores"
    parts = [machine, table(_COMPARISON, comparison), table(_OURS, details), "\n".join(failures)]
    return "\n\n".join(filter(None, parts))


def _comparison(runs: list[Run], ours_s: float | None) -> tuple[str, ...]:
    seconds = _median(runs, "seconds")
    first_step = {run["cache"]: run["first_step_s"] for run in runs}
    return (
        _cell(seconds, "{:.1f}") if runs else "failed",
        _cell(_ratio(seconds, ours_s), "{:.2f}x"),
        _cell(_median(runs, "tokens"), "{:.0f}"),
        _cell(first_step.get("cold"), "{:.0f}"),
        _cell(first_step.get("warm"), "{:.0f}"),
        _cell(max((run["peak_gb"] for run in runs), default=None), "{:.1f}"),
    )


def _details(runs: list[Run], matmul_gflops: float | None) -> tuple[str, ...]:
    seconds = _mean(runs, "seconds")
    gflops = _ratio(_ratio(_mean(runs, "flops"), seconds), 1e9)
    started = {run["cache"]: run["steps"][0].get("started_s") for run in runs}
    return (
        _cell(gflops, "{:.0f}"),
        _cell(matmul_gflops, "{:.0f}"),
        _cell(_ratio(gflops, matmul_gflops), "{:.0%}"),
        _cell(_mean(runs, "skipped"), "{:.0%}"),
        _cell(_ratio(_mean(runs, "host_s"), seconds), "{:.1%}"),
        _cell(started.get("warm"), "{:.1f}"),
    )


def _timed(runs: list[Run], field: str = "seconds") -> list[float]:
    """The field's values in every step but those that pay for compilation."""
    return [step[field] for run in runs for step in run["steps"][run.get("untimed", 1) :] if field in step]


def _median(runs: list[Run], field: str) -> float | None:
    values = _timed(runs, field)
    return statistics.median(values) if values else None


def _mean(runs: list[Run], field: str) -> float | None:
    values = _timed(runs, field)
    return statistics.fmean(values) if values else None


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


def _cell(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
