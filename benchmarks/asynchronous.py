"""What running the sampler ahead costs in learning, and gains in time.

python -m benchmarks.asynchronous

The task is that of `benchmarks.learning`. The timing keeps only SmolLM2's first few layers, and has a reward that waits
for as long as the rest of a synchronous step takes.
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

import jaxrl_llm as jrl
from benchmarks import learning, scaling, workloads
from benchmarks.table import table
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.curricula import Syllabus
from jaxrl_llm.models import Policy
from jaxrl_llm.runtime.collectors import remember
from jaxrl_llm.runtime.prompts import InOrder
from jaxrl_llm.train.loop import steps
from jaxrl_llm.train.managed import ManagedStage
from jaxrl_llm.train.schedule import Schedule

WARM_UP, TIMED = 4, 12


def final_accuracies(policy: Policy, algorithm: jrl.Algorithm, staleness: int, seeds: Sequence[int]) -> list[float]:
    step, dataset = learning.make_step(policy, algorithm)
    prompts = InOrder(Syllabus(dataset, len(dataset), None))
    collect = step.runtime.collector(staleness=staleness, last_step=learning.STEPS)
    accuracies = []
    for key in map(jax.random.key, seeds):
        state = step.init(learning.random_weights(policy, key), key)
        state = remember(state, collect.initial_carry(state.memory))
        with collect.running():
            for info in itertools.islice(steps(state, prompts, collect, step.runtime.updater(), 0), learning.STEPS):
                state = info.state
        accuracies.append(float(learning.accuracy(policy, state.params)))
    return accuracies


def timed_steps(policy: Policy, params: Any, staleness: int, wait_s: float) -> list[dict[str, float]]:
    """The metrics of the steps between the warm-up and the last few, which start no more batches."""

    def waiting(completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[float]:
        time.sleep(wait_s)
        return [sum(ids) % 97 for ids in completion_ids]

    optimizer, sampling = optax.adamw(workloads.LEARNING_RATE), jrl.Sampling(8, 16)
    step = jrl.make_step(policy, jrl.recipes.decoupled_ppo(), jrl.rewards.host(waiting), optimizer, sampling)
    dataset = jrl.data.Dataset(policy.tokenizer, workloads.examples(workloads.WORKLOADS["dense"])[:4])
    with tempfile.TemporaryDirectory() as folder:
        schedule, directory = Schedule(WARM_UP + TIMED + staleness, 4, staleness=staleness), RunDirectory(folder)
        ManagedStage(step, dataset, schedule, directory).run(lambda *_: step.init(params, jax.random.key(0)))
        return directory.metrics.read()[WARM_UP : WARM_UP + TIMED]


def main() -> None:
    policy, params = scaling.first_layers()
    rest_s = statistics.fmean(x["time/step_s"] for x in timed_steps(policy, params, 0, 0.0))
    runs = {staleness: timed_steps(policy, params, staleness, rest_s) for staleness in (0, 1, 2)}
    rates = {n: sum(x["tokens/sampled"] for x in own) / sum(x["time/step_s"] for x in own) for n, own in runs.items()}
    print(f"A step takes {rest_s:.2f} s, and the reward then waits as long.")
    print(
        table(
            ("Staleness", "Tokens a second", "Gain"),
            [(str(n), f"{x:.0f}", f"{x / rates[0]:.2f}x") for n, x in rates.items()],
        )
    )

    policy, rows = learning.make_policy(), []
    for name, staleness in (("decoupled_ppo", 0), ("decoupled_ppo", 2), ("llamarl", 2)):
        found = np.array(final_accuracies(policy, getattr(jrl.recipes, name)(), staleness, range(learning.SEEDS)))
        rows.append((name, str(staleness), *(f"{x:.2f}" for x in (found.mean(), found.min(), found.max()))))
    print(table(("Method", "Staleness", "Mean at the end", "Lowest", "Highest"), rows))


if __name__ == "__main__":
    main()
