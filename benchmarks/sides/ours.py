"""jaxrl_llm's side: the run that `jaxrl-llm train grpo` makes, with its logs, and with default speed settings.

An `--option` is a config key. A step's time runs from the end of one step to the end of the next.
"""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import psutil

from benchmarks import workloads
from benchmarks.sides.protocol import Arguments, arguments, report
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.training import train
from jaxrl_llm.rewards import text_of
from jaxrl_llm.train.loop import Loop, Watcher
from jaxrl_llm.train.throughput import model_flops


def reward(completions: list[Any], answer: list[str], workload: list[str]) -> list[float]:
    rows = zip(workload, completions, answer, strict=True)
    return [workloads.reward(workloads.WORKLOADS[name], text_of(completion), gold) for name, completion, gold in rows]


def overrides(given: Arguments, folder: Path) -> dict[str, Any]:
    """The config of a workload, whose rows this writes into `folder`."""
    workload, path = given.workload, folder / "rows.jsonl"
    path.write_text(
        "".join(json.dumps({**row, "workload": workload.name}) + "\n" for row in workloads.examples(workload))
    )
    return {
        "model.name": workloads.MODEL,
        "model.dtype": given.dtype,
        "data.path": str(path),
        "data.shuffle": False,
        "reward": "benchmarks.sides.ours:reward",
        "reward_timeout": 0,  # In this process, as the peers' rewards are.
        "steps": given.steps,
        "prompts_per_step": workload.prompts_per_step,
        "group_size": workload.group_size,
        "max_new_tokens": workload.max_new_tokens,
        "learning_rate": workloads.LEARNING_RATE,
        "eval_every": 0,
        **given.options,
    }


class Reporter(Watcher):
    def started(self, loop: Loop, step: int) -> None:
        self._loop, self._clock = loop, time.perf_counter()

    def stepped(self, metrics: dict[str, Any]) -> None:
        seconds, self._clock = time.perf_counter() - self._clock, time.perf_counter()
        report(
            seconds=seconds,
            tokens=metrics["tokens/sampled"],
            flops=model_flops(self._loop.step, metrics),
            skipped=metrics["update/skipped"],
            host_s=seconds - metrics["time/sample_s"] - metrics["time/update_s"],
            started_s=time.time() - metrics["time/step_s"] - psutil.Process().create_time(),
            metrics=metrics,
        )
        if metrics["step"] == self._loop.schedule.steps:
            # Like the peers, leave without a checkpoint; the loop would always write a last one.
            shutil.rmtree(self._loop.directory.path.parent)
            os._exit(0)


def main() -> None:
    given = arguments()
    jax.config.update("jax_compilation_cache_dir", str(given.cache))
    with tempfile.TemporaryDirectory() as folder:
        train(load_config("grpo", overrides(given, Path(folder))), Path(folder, "run"), Reporter())


if __name__ == "__main__":
    main()
