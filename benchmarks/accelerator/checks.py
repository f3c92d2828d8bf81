"""The five laws and the device's own kernels, on a small model with one dense layer and one of experts."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrl_llm as jrl
from benchmarks.accelerator.random_models import first_token, prompts_of, random_params, random_policy
from benchmarks.accelerator.workload import WORKLOADS, Workload, report
from jaxrl_llm.extras import EVICTIONS
from jaxrl_llm.train import Microbatching
from jaxrl_llm.train.throughput import compilations


class Check(NamedTuple):
    name: str
    found: float
    most: float


def distance(found: Any, expected: Any) -> float:
    """Relative, of two trees."""
    return float(optax.tree.norm(optax.tree.sub(found, expected)) / optax.tree.norm(expected))


def checks(workload: Workload) -> Iterator[Check]:
    """The laws are stated for float32. Some kernels take only bfloat16, so they are compared with the float32 run."""
    head, length = workload.model["head_dim"], workload.max_new_tokens // 4
    config = workload.model | dict(vocab_size=512, hidden_size=2 * head, intermediate_size=4 * head)
    config |= dict(model_type="qwen3_moe", num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    # Each token chooses all experts, since rounding could change a choice among them.
    config |= dict(mlp_only_layers=[0], num_experts=4, num_experts_per_tok=4, moe_intermediate_size=head)
    rng = np.random.default_rng(0)
    prompts = prompts_of(rng.integers(0, 512, (4, length)), rng.integers(1, length, 4))
    exact = random_policy(config, "float32")
    params, key = random_params(exact), jax.random.key(0)
    sampling = jrl.Sampling(4, length, narrowings=0, cache_tokens=8 * max(length, exact.backend.page))

    def step_of(policy: jrl.models.Policy, tokens: int | None = None) -> jrl.train.Step:
        return jrl.make_step(policy, jrl.recipes.grpo(), first_token, optax.sgd(1.0), sampling, Microbatching(tokens))

    def gradient(step: jrl.train.Step, pool: Any) -> Any:
        return optax.tree.sub(params, jax.jit(step.learn)(state, pool)[0].params)

    with jax.default_matmul_precision("highest"):
        step = step_of(exact)
        state = step.init(params, key)
        gather, learn = jax.jit(lambda state: step.pool(*step.collect(state, prompts))), jax.jit(step.learn)
        pool = gather(state)
        after, metrics = learn(state, pool)
        expected = optax.tree.sub(params, after.params)
        assert EVICTIONS in pool.rollout.extras, "The pool must be small enough to run out."
        yield Check("law 1: largest gap of log-probabilities", metrics["logprob_gap/max"], 1e-3)
        split = gradient(step_of(exact, 2 * length), pool)
        yield Check("law 2: gradient in other microbatches", distance(split, expected), 1e-4)

        compiled = compilations.count
        again = learn(state, gather(state))[0]
        learn(after, gather(after))
        compiled = compilations.count - compiled
        yield Check("law 3: weights after the same step again", distance(again.params, after.params), 0)
        yield Check("law 4: compilations in later steps", compiled, 0)

        broken = replace(state, params=jax.tree.map(lambda x: x.at[(0,) * x.ndim].set(jnp.inf), params))
        kept = learn(broken, pool)[0].params
        changed = optax.tree.sum(jax.tree.map(jnp.not_equal, kept, broken.params))
        yield Check("law 5: weights changed by a non-finite gradient", changed, 0)

    rounded = step_of(random_policy(config, "bfloat16"))
    yield Check("update's kernels: bfloat16 gradient", distance(gradient(rounded, pool), expected), 0.05)
    with_kernels = jax.jit(lambda state: rounded.pool(*rounded.collect(state, prompts)))(state)
    with jax.default_matmul_precision("highest"):
        gap = learn(state, with_kernels)[1]["logprob_gap/mean"]
    yield Check("sampler's kernels: mean gap of bfloat16 to float32", gap, 0.05)


def main(workload: Workload) -> int:
    status = 0
    for name, found, most in checks(workload):
        holds = found <= most
        report("checks", name, f"{'ok' if holds else 'FAILED'}: {found:.2g}, and at most {most:g} is allowed")
        status |= not holds
    return status


if __name__ == "__main__":
    sys.exit(main(WORKLOADS[sys.argv[1]]))
