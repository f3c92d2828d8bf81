"""jaxrl_llm's side: the sampler and the update of `make_step`, with the sizes that it chooses itself."""

import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrl_llm as jrl
from benchmarks.accelerator.random_models import first_token, prompts_of, random_params, random_policy
from benchmarks.accelerator.workload import LEARNING_RATE, WORKLOADS, Workload, report, report_speed
from jaxrl_llm.core.keys import numbered_key
from jaxrl_llm.core.scored import Scored
from jaxrl_llm.extras import EVICTIONS
from jaxrl_llm.models import Policy
from jaxrl_llm.plan import memory, slices
from jaxrl_llm.rollout.sizes import Sizes, token_bytes
from jaxrl_llm.train.throughput import matmul_rate


def copy_rate(size: int) -> float:
    """The bytes a second that the device reads and writes when it copies so many."""
    array, copy = jnp.zeros(size // 4), jax.jit(lambda x: x + 1)
    return 2 * size / min(timeit.repeat(lambda: copy(array).block_until_ready(), number=1, repeat=10))


def least_sampling_bytes(policy: Policy, workload: Workload) -> float:
    """What an engine with room for all responses reads: for each step the weights, and each cached token once."""
    lengths = workload.lengths().astype(float)
    cached = np.sum(lengths * (lengths + 1) / 2) + workload.prompt_tokens * lengths.max(axis=1).sum()
    return lengths.max() * memory.cast_bytes(policy) + cached * token_bytes(policy)


def least_update_flops(policy: Policy, workload: Workload) -> float:
    """Forward and backward, with each prompt once and causal attention, and without padding or recomputation."""
    lengths, prompt = workload.lengths().astype(float), workload.prompt_tokens
    pairs = workload.prompts * prompt**2 / 2 + np.sum(lengths * (prompt + lengths / 2))
    attention = pairs * sum(2 * shape.heads * shape.head_width for shape in policy.caches)
    trunk = (workload.prompts * prompt + lengths.sum()) * policy.trunk_products
    return 6 * (trunk + lengths.sum() * policy.vocab_size * policy.width + attention)


def main(workload: Workload) -> None:
    policy, device = random_policy(workload.model), jax.local_devices()[0]
    sampling = jrl.Sampling(workload.group_size, workload.max_new_tokens)
    step = jrl.make_step(policy, jrl.recipes.grpo(), first_token, optax.adamw(LEARNING_RATE), sampling)
    prompts, lengths = prompts_of(workload.prompt_ids(), workload.prompt_tokens), workload.lengths()
    sizes = Sizes.of(policy.for_sampling, step.sampling, workload.prompts, workload.prompt_tokens)
    report("ours", "device", f"{device.device_kind}, JAX {jax.__version__}, {policy.dtype}")
    report("ours", "slots and cache", f"{sizes.slots} responses, {sizes.cache_tokens:,} tokens")

    bandwidth = copy_rate(policy.backend.memory // 32)
    specified = [chip.flops for chip in slices.CHIPS.values() if chip.accelerator_type == device.device_kind]
    peak, basis = (specified[0], "the specification's") if specified else (matmul_rate(policy), "a large product's")
    state = jax.jit(step.init, donate_argnums=0)(random_params(policy), jax.random.key(0))

    def gather(state: jrl.TrainState, prompts: jrl.Prompts, lengths: Any) -> Scored:
        rollout = jrl.rollout.sample(
            policy, state.params, prompts, numbered_key(state.key, state.draws), step.sampling, lengths
        )
        assert step.reward
        return step.pool(rollout, step.generation.device_values(step.weights(state), rollout))

    start = time.perf_counter()
    lowered = jax.jit(gather).lower(state, prompts, lengths)
    with ThreadPoolExecutor() as threads:
        compiling = threads.submit(lowered.compile)
        update = jax.jit(step.learn, donate_argnums=0).lower(state, lowered.out_info).compile()
    sampler = compiling.result()
    report("ours", "compiling", f"{time.perf_counter() - start:.0f} s")

    for forced in (np.minimum(lengths, 8), lengths):  # A short step first, to load the programs onto the device.
        start = time.perf_counter()
        pool = jax.block_until_ready(sampler(state, prompts, forced))
        sampled = time.perf_counter()
        state, metrics = jax.block_until_ready(update(state, pool))
        sample_s, update_s = sampled - start, time.perf_counter() - sampled
    np.testing.assert_array_equal(pool.rollout.length, lengths)
    assert metrics["update/skipped"] == 0 and 0 < metrics["grad_norm"] < np.inf, metrics

    peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use")
    report_speed("ours", int(lengths.sum()), sample_s, update_s, peak_bytes)
    share = least_sampling_bytes(policy.for_sampling, workload) / bandwidth / sample_s
    report("ours", "share of the bandwidth roofline", f"{share:.1%} of a copy's {bandwidth / 1e9:,.0f} GB/s")
    mfu = least_update_flops(policy, workload) / peak / update_s
    report("ours", "MFU of the update", f"{mfu:.1%} of {basis} {peak / 1e12:,.2f} TFLOP/s")
    report("ours", "responses prefilled again", f"{np.sum(pool.rollout.extras.get(EVICTIONS, 0))}")
    report("ours", "gap between sampler's and trainer's log-probabilities", f"{metrics['logprob_gap/mean']:.2e} mean")


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]])
