"""Refilling against static batches, ten times the prompts, padding, and the update's memory with a large vocabulary.

python -m benchmarks.scaling

These are about scheduling and shapes, so they keep only the model's first few layers, and take a few minutes.
"""

import dataclasses
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jaxrl_llm as jrl
from benchmarks import workloads
from jaxrl_llm.models import DecoderConfig, Policy
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.train import Step
from jaxrl_llm.types import Params

LAYERS = 4
SLOTS = 32
GROUP_SIZE = 8


def medians(*runs: Callable[[], Any]) -> list[float]:
    """Of three alternating rounds, after one to warm up."""
    rounds = [[timeit.timeit(lambda: jax.block_until_ready(run()), number=1) for run in runs] for _ in range(4)]  # noqa: B023
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def prompts(policy: Policy, count: int) -> jrl.Prompts:
    """The same four questions over and over, so that the work is in proportion to `count`."""
    dataset = jrl.data.Dataset(policy.tokenizer, workloads.examples(workloads.WORKLOADS["dense"])[:4])
    return dataset.batch(index % 4 for index in range(count))


def make_step(policy: Policy, sampling: jrl.Sampling) -> Step:
    optimizer = optax.adamw(workloads.LEARNING_RATE)
    return jrl.make_step(policy, jrl.recipes.grpo(), lambda rollout: rollout.tokens.sum(-1) % 97, optimizer, sampling)


def refilling(policy: Policy, params: Params) -> None:
    budget = np.full((16, GROUP_SIZE), 8)
    budget[::4, 3] = 128
    sample, key = jax.jit(jrl.rollout.sample, static_argnums=(0, 4)), jax.random.key(0)
    sampling, few, many = jrl.Sampling(GROUP_SIZE, 128, slots=SLOTS), prompts(policy, 4), prompts(policy, 16)
    static = dataclasses.replace(sampling, narrowings=0)
    refilled, batches = medians(
        lambda: sample(policy, params, many, key, sampling, budget),
        lambda: [sample(policy, params, few, key, static, part) for part in np.split(budget, 4)],
    )
    lengths = np.asarray(sample(policy, params, many, key, sampling, budget).length)
    print(
        f"128 responses (median {np.median(lengths):.0f} tokens, {np.sum(lengths > 64)} over 64) in {SLOTS} slots: "
        f"{refilled:.1f} s refilled, {batches:.1f} s as static batches: {batches / refilled:.1f}x."
    )


def more_prompts(policy: Policy, params: Params) -> None:
    step = make_step(policy, jrl.Sampling(GROUP_SIZE, 8, slots=SLOTS))
    state, few, many = step.init(params, jax.random.key(0)), prompts(policy, 4), prompts(policy, 40)
    small, large = (jax.jit(step).lower(state, batch).compile() for batch in (few, many))
    before, after = medians(lambda: small(state, few), lambda: large(state, many))
    print(
        f"4 and 40 prompts: {before:.1f} s and {after:.1f} s a step ({after / before:.1f}x), "
        f"with {_scratch_gb(small):.3f} GB and {_scratch_gb(large):.3f} GB for activations and caches."
    )


def padding(policy: Policy, params: Params) -> None:
    """The training loop's step with a long prompt elsewhere in the file, and with a high limit on responses."""
    rows = workloads.examples(workloads.WORKLOADS["dense"])[:4]
    long_row = {"prompt": " long" * 3000, "answer": "0"}

    def run(examples: list[Any], limit: int, **sampling: Any) -> Callable[[], Any]:
        step = make_step(policy, jrl.Sampling(GROUP_SIZE, limit, **sampling))
        state, batch = (
            step.init(params, jax.random.key(0)),
            jrl.data.Dataset(policy.tokenizer, examples).batch(range(4)),
        )
        return lambda: step(state, batch)[1]

    plain, beside = medians(run(rows, 64), run([*rows, long_row], 64))
    print(
        f"With a prompt of 3,000 tokens in the file: {beside:.1f} s a step, not {plain:.1f} s ({beside / plain:.2f}x)."
    )
    # All tokens are then about equally likely, and one in 48 ends a response.
    ending = dict(temperature=100.0, stop_ids=range(0, policy.tokenizer.vocab_size, 48))
    runs = run(rows, 64, **ending), run(rows, 640, **ending)
    (low, high), (few, many) = medians(*runs), (int(x()["tokens/sampled"]) for x in runs)
    print(f"Ten times the token limit: {high / low:.2f}x the time ({high:.1f} s) for {many / few:.2f}x the tokens.")


def large_vocabulary(policy: Policy) -> None:
    policy = _resized(policy, vocab_size=150_000)
    step = make_step(policy, jrl.Sampling(GROUP_SIZE, 2048))
    state = step.abstract_state()
    pool = jax.eval_shape(step.pool, *jax.eval_shape(step.collect, state, prompts(policy, 2)))
    program = jax.jit(step.learn, donate_argnums=0).lower(state, pool).compile()
    print(
        f"The update for 16 x 2,048 tokens and 150,000 ids (compiled only) needs {_scratch_gb(program):.1f} GB besides "
        f"its state; all its logits would take {16 * 2048 * 150_000 * 4 / 1e9:.1f} GB."
    )


def _config(policy: Policy) -> DecoderConfig:
    assert isinstance(policy.network, Decoder)
    return policy.network.config


def _resized(policy: Policy, **changes: Any) -> Policy:
    return dataclasses.replace(policy, network=Decoder(dataclasses.replace(_config(policy), **changes)))


def _scratch_gb(program: Any) -> float:
    return program.memory_analysis().temp_size_in_bytes / 1e9


def first_layers() -> tuple[Policy, Params]:
    policy, params = jrl.models.load(workloads.MODEL)
    policy = _resized(policy, layers=_config(policy).layers[:LAYERS])
    params["model"]["layers"] = {index: params["model"]["layers"][index] for index in range(LAYERS)}
    return policy, params


def main() -> None:
    policy, params = first_layers()
    refilling(policy, params)
    more_prompts(policy, params)
    padding(policy, params)
    large_vocabulary(policy)


if __name__ == "__main__":
    main()
