"""Top-k and top-p: the cut-off that is found without sorting, and its replay in the trainer."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import kernels
from jaxrl_llm.rollout.sampling import choose
from tests import tiny

KEY = jax.random.key(0)
SAMPLING = jrl.Sampling(4, 12, temperature=0.8, top_k=9, top_p=0.7, narrowings=0, replay_cutoff=True)


def test_the_cutoff_is_the_one_that_sorting_finds():
    rng, find = np.random.default_rng(0), jax.jit(kernels.cutoff)
    for scale, digits in itertools.product((1e-3, 1, 30), (0, 7)):  # Rounded logits have ties, and zeros of both signs.
        logits = np.float32(np.round(rng.normal(0, scale, 1000), digits))
        logits[rng.integers(0, 1000, 20)] = -np.inf
        ordered = np.sort(logits)[::-1]
        for k in (1, 2, 50, 975):
            assert find(logits, np.ones(1000, np.float32), k) == ordered[k - 1]
        weights = np.float32(rng.integers(0, 100, 1000))  # Whole numbers, so that the order of summing is no matter.
        running = np.cumsum(weights[np.argsort(-logits)])
        for wanted in (1, 777, 0.9 * running[-1]):
            assert find(logits, weights, wanted) == ordered[np.searchsorted(running, wanted)]
        assert find(logits, weights, 2 * running[-1]) == -np.inf


def test_choosing_a_token_neither_sorts_nor_loops():
    text = jax.jit(lambda logits: choose(KEY, logits, SAMPLING)).trace(jnp.zeros(1000)).jaxpr.pretty_print()
    assert not any(f" {word}[" in text for word in ("sort", "top_k", "while", "scan"))


def truncated_logprobs(policy, params, batch):
    """Of the distribution that `SAMPLING` draws from, by sorting."""
    chunk = tiny.dense_chunk(policy, params, batch, SAMPLING.temperature)
    ordered = -jnp.sort(-jax.lax.stop_gradient(chunk.logits))[..., : SAMPLING.top_k]
    chances = jax.nn.softmax(ordered)
    lowest = jnp.min(ordered, axis=-1, where=chances.cumsum(-1) - chances < SAMPLING.top_p, initial=jnp.inf)
    logprobs = jax.nn.log_softmax(jnp.where(chunk.logits >= lowest[..., None], chunk.logits, -1e30))
    return jnp.take_along_axis(logprobs, chunk.targets[..., None], -1).reshape(batch.tokens.shape)


@pytest.fixture(scope="module")
def step(model):
    algorithm = jrl.recipes.dr_grpo()
    return jrl.make_step(model[0], algorithm, tiny.digit_share, optax.sgd(1.0), SAMPLING)


@pytest.mark.slow
def test_laws_1_and_2_hold_for_the_truncated_distribution(model, step):
    state, prompts = step.init(model[1], KEY), tiny.prompts([5, 20, 9])
    rollout, values = jax.jit(step.collect)(state, prompts)
    expected = jax.jit(truncated_logprobs, static_argnums=0)(*model, rollout)
    np.testing.assert_allclose(rollout.logprobs, jnp.where(rollout.exists, expected, 0), atol=1e-4)

    batch = step.prepare(state, step.batch(rollout, values))[1]
    after, metrics = jax.jit(step.update)(state, batch, None)
    assert metrics["logprob_gap/max"] < 1e-3

    def loss(params):
        logprobs = jnp.where(batch.mask, truncated_logprobs(model[0], params, batch), 0)
        return step.algorithm.objective({"logprobs": logprobs}, replace(batch, old_logprobs=rollout.logprobs))[0]

    grads = jax.jit(jax.grad(loss))(model[1])
    assert tiny.relative_distance(optax.tree.sub(model[1], after.params), grads) < 1e-4
    plain = tiny.dense_gradient(*model, batch, step.algorithm.loss, SAMPLING.temperature)[1]
    assert tiny.relative_distance(plain, grads) > 0.05, "the test must tell the two distributions apart"


def test_replaying_needs_something_to_be_cut_off():
    with pytest.raises(jrl.UserError, match="nothing is cut off"):
        jrl.Sampling(replay_cutoff=True)
