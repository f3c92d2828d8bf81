"""One HTML file about one run or several."""

import collections
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm import _html
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.errors import require
from jaxrl_llm.evaluate.findings import findings

_CURVES = {
    "reward/mean": "Reward",
    "accuracy": "Evaluation accuracy",
    "length/mean": "Tokens in a response",
    "entropy": "Entropy of a token",
    "reward/flat_groups": "Groups with equal rewards",
    "length/truncated": "Responses cut off",
    "kl": "KL from the reference",
    "grad_norm": "Gradient norm",
    "loss": "Loss",
    "clip_fraction": "Clipped tokens",
    "logprob_gap/mean": "Sampler-trainer gap",
    "time/step_s": "Seconds a step",
}
_OWN_METRICS = ("reward/", "shaping/", "episode/", "role/", "value/", "preference/", "pairs/", "curriculum/", "kl/")
_COLOURS = ("#0969da", "#e16f24", "#1a7f37", "#cf222e", "#8250df", "#8c6d3f", "#bf3989", "#59636e")


class _Run(NamedTuple):
    """What the template shows of one run."""

    name: str
    colour: str
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    findings: Sequence[Any]
    samples: dict[int, list[_html.Group]]


def report(workdirs: Sequence[str | Path], output: str | Path, steps: int = 12) -> None:
    """Writes an HTML report on runs: curves, findings, and the logged groups of at most `steps` evenly spaced steps of
    each.
    """
    require(steps >= 0 and bool(workdirs), "Give at least one run, and 0 or more steps.")
    directories = {str(path): RunDirectory(path) for path in workdirs}
    for run in directories.values():
        require(bool(run.read_manifest()), f"{run} is not a run: it has no run.json. Give a --workdir of `train`.")
    output = Path(output).expanduser()
    require(output.suffix.lower() in (".html", ".htm"), f"A report is HTML. Give --output a name like {output}.html.")

    colours = itertools.cycle(_COLOURS)
    runs = [_read(name, directory, next(colours), steps) for name, directory in directories.items()]
    logged = {key for run in runs for record in run.metrics for key in record}
    others = {key: key for key in sorted(logged - _CURVES.keys()) if key.startswith(_OWN_METRICS)}
    charts = dict(charts=_charts(runs, _CURVES), more_charts=_charts(runs, others))
    page = _html.render("report.html", runs=runs, table=_table(runs), **charts)

    output.parent.mkdir(parents=True, exist_ok=True)
    staged = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        staged.write_text(page + "\n", "utf-8")
        staged.replace(output)
    finally:
        staged.unlink(missing_ok=True)


def _read(name: str, directory: RunDirectory, colour: str, steps: int) -> _Run:
    metrics = directory.metrics.read()
    evaluations = directory.evaluations.read()
    places = np.linspace(len(metrics) - 1, 0, min(steps, len(metrics)))
    chosen = {metrics[round(place)]["step"] for place in places}
    records = collections.defaultdict[int, list[dict[str, Any]]](list)
    for record in directory.samples:
        if record["step"] in chosen:
            records[record["step"]].append(record)
    samples = {step: _html.groups(own) for step, own in records.items()}
    config = directory.read_manifest()["config"]
    return _Run(name, colour, config, metrics, evaluations, list(findings(metrics, evaluations)), samples)


def _charts(runs: list[_Run], labels: dict[str, str]) -> dict[str, str]:
    """By label, an image of each metric that some run has logged."""
    from jaxrl_llm.evaluate.plots import curves  # Matplotlib is slow to import.

    charts = {}
    for key, label in labels.items():
        lines = []
        for run in runs:
            log = run.evaluations if key == "accuracy" else run.metrics
            if points := [(record["step"], record[key]) for record in log if record.get(key) is not None]:
                lines.append((run.colour, points))
        if lines:
            charts[label] = curves(label, lines)
    return charts


def _table(runs: list[_Run]) -> dict[str, list[Any]]:
    """Each row's name, and its value for each run. It has the settings in which the runs differ."""
    configs = [run.config for run in runs]
    keys = sorted({key for config in configs for key in config if any(x.get(key) != config[key] for x in configs)})

    def accuracy(evaluations: list[dict[str, Any]]) -> str:
        scores = [f"{x['accuracy']:.1%} at step {x['step']}" for x in evaluations if x["accuracy"] is not None]
        return ", ".join(dict.fromkeys(scores[:1] + scores[-1:])) or "not measured"

    rows: dict[str, list[Any]] = {"steps taken": [len(run.metrics) for run in runs]}
    rows["evaluation accuracy"] = [accuracy(run.evaluations) for run in runs]
    return rows | {key: [x.get(key, "") for x in configs] for key in ("recipe", "model.name", "reward", *keys)}
