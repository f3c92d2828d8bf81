"""What the training loop's programs do not depend on: hyperparameters' values, and padding."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm.constants import LiftingJit, lifted
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.planning import workloads
from jaxrl_llm.plan import programs
from tests import tiny

KEY = jax.random.key(0)


def test_runs_that_differ_in_hyperparameters_have_the_same_programs(model_folder):
    def lowered(**keys):
        config = load_config("grpo", {"model.name": str(model_folder), "max_new_tokens": 8, "warmup_steps": 2} | keys)
        (workload,) = workloads(config, jax.devices()[:1])
        return [x.lower().as_text() for x in (*programs.trace_sampler(workload), programs.trace_update(workload))]

    clips = {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.3}
    other = lowered(seed=5, learning_rate=3e-4, kl_coef=0.2, weight_decay=0.1, max_grad_norm=5, **clips)
    assert lowered(kl_coef=0.04, weight_decay=0.01) == other


def test_a_users_jitted_function_serves_several_programs():
    inner = jax.jit(lambda x: x * lifted(3.0))
    first = LiftingJit(lambda x: inner(x) + lifted(1.0))
    second = LiftingJit(lambda x: lifted(10.0) - inner(x) + sum(map(lifted, range(100))))
    one = jnp.float32(1)
    assert (first(one), second(one), inner(one), first(jnp.ones(2)).tolist()) == (4, 4957, 3, [4, 4])


def to_the_limit(batch):
    return replace(batch, length=jnp.full_like(batch.length, 12), mask=jnp.ones_like(batch.mask))


@pytest.mark.cases(slow=["plain", "other_responses"])
@pytest.mark.parametrize(
    ("changes", "row"),
    [({}, 32), (dict(minibatches=2), 32), (dict(transforms=to_the_limit), 224)],
    ids=["plain", "minibatches", "other_responses"],
)
def test_rows_are_as_long_as_the_batch_needs_and_give_the_same_step(model, changes, row):
    policy = replace(model[0], backend=replace(tiny.SMALL_BLOCKS, row=16))
    algorithm = jrl.recipes.grpo(kl_coef=0.1, clip_low=0.01, **changes)
    step = jrl.make_step(policy, algorithm, tiny.digit_share, optax.sgd(0.1), jrl.Sampling(4, 12, narrowings=0))
    state, prompts = step.init(model[1], KEY), tiny.prompts([5, 19, 1, 12], width=200)
    (expected, pure), (found, metrics) = jax.jit(step)(state, prompts), step(state, prompts)

    def row_length(metrics):
        tokens = metrics["update/prompt_tokens"] + metrics["update/response_tokens"]
        return tokens / metrics["update/fill"] / metrics["update/microbatches"]

    assert row_length(pure) > 200
    assert row / 2 < row_length(metrics) < 1.05 * row  # A group that takes two rows has its prompt in both.
    np.testing.assert_allclose(metrics["loss"], pure["loss"], atol=1e-6)
    moves = (optax.tree.sub(x.params, state.params) for x in (found, expected))
    assert tiny.relative_distance(*moves) < 1e-4
