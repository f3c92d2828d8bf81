"""The array functions against their formulas, and the parts that are built on them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import functional, losses

N = 3  # B = G = T, where a wrong broadcast raises no error.
RANDOM = np.random.default_rng(0)
REWARDS = RANDOM.normal(size=(N, N)).astype("f4")
LOGPROBS, OLD, VALUES = -RANDOM.uniform(0.5, 1.5, (3, N, N, N)).astype("f4")
MASK = RANDOM.uniform(size=(N, N, N)) < 0.7
MASK[..., 0] = True
PROMPTS = jrl.Prompts(np.ones((N, 1), int), np.ones(N, int), np.arange(N))
BATCH = jrl.Batch(PROMPTS, MASK * 1, MASK.sum(-1), MASK, jrl.Score.of(REWARDS), old_logprobs=OLD, ref_logprobs=VALUES)
BATCH = jax.tree.map(jnp.asarray, replace(BATCH, key=jax.random.key(0), origin=np.tile([0, 0, 2], (N, 1))))


def test_group_advantages_leave_unscored_responses_out():
    rewards, scored = np.pad(REWARDS, ((0, 0), (1, 0)), constant_values=np.nan), REWARDS
    centred = scored - scored.mean(1, keepdims=True)
    for function, expected in {
        functional.group_centred: centred,
        functional.group_normalised: centred / (scored.std(1, ddof=1, keepdims=True) + 1e-6),
        functional.leave_one_out: scored - (scored.sum(1, keepdims=True) - scored) / (N - 1),
        functional.batch_scaled: centred / (scored.std(ddof=1) + 1e-4),
    }.items():
        np.testing.assert_allclose(function(rewards), np.pad(expected, ((0, 0), (1, 0))), atol=1e-5)


@pytest.mark.parametrize("shape", [(N, N, N), (N * N, N)])
def test_returns_and_gae_step_over_masked_tokens(shape):
    rewards, values = (np.where(MASK, x, np.nan).reshape(shape) for x in (LOGPROBS, VALUES))
    mask, returns, advantages = MASK.reshape(shape), np.zeros(shape), np.zeros(shape)
    for response in np.ndindex(shape[:-1]):
        later_return = later_advantage = later_value = 0
        for token in np.flatnonzero(mask[response])[::-1]:
            at = (*response, token)
            returns[at] = later_return = rewards[at] + 0.9 * later_return
            advantages[at] = later_advantage = rewards[at] + 0.9 * later_value - values[at] + 0.45 * later_advantage
            later_value = values[at]
    np.testing.assert_allclose(functional.discounted_return(rewards, mask, 0.9), returns, atol=1e-5)
    np.testing.assert_allclose(functional.gae(rewards, values, mask, 0.9, 0.5), advantages, atol=1e-5)


def test_policy_gradient_is_the_formula_and_the_part():
    def formula(logprobs):
        ratio, a = jnp.exp(logprobs - OLD), REWARDS[..., None]
        return -(jnp.minimum(ratio * a, jnp.clip(ratio, 0.8, 1.3) * a) * MASK).sum() / MASK.sum()

    def flat(logprobs):
        arrays = (x.reshape(N * N, N) for x in (logprobs, OLD, MASK))
        return functional.policy_gradient(next(arrays), next(arrays), REWARDS.ravel(), next(arrays), high=0.3)

    part = losses.policy_gradient(surrogate=losses.clip(0.2, 0.3))
    expected = jax.value_and_grad(formula)(LOGPROBS)
    assert 0 < np.count_nonzero(expected[1]) < MASK.sum(), "some tokens are clipped"
    for loss in (
        lambda x: functional.policy_gradient(x, OLD, REWARDS, MASK, high=0.3),
        flat,
        lambda x: part({"logprobs": x}, replace(BATCH, advantages=REWARDS))[0],
    ):
        jax.tree.map(
            lambda *both: np.testing.assert_allclose(*both, atol=1e-6), jax.value_and_grad(loss)(LOGPROBS), expected
        )


@pytest.mark.parametrize(
    "loss",
    [
        losses.policy_gradient(losses.geometric_ratio(0.1)),
        losses.policy_gradient(surrogate=losses.clipped_weight(), weight=losses.high_covariance(0.3)),
        losses.policy_gradient(weight=losses.clip_cov(0.2, -1.0)),
        losses.advantage_regression(),
        losses.pairwise_clip(),
        losses.group_alignment(),
    ],
    ids=["geometric", "covariance", "clip_cov", "regression", "pairwise", "alignment"],
)
def test_an_advantage_for_each_response_is_the_same_as_on_its_tokens(loss):
    @jax.jit
    def run(advantages):
        batch = replace(BATCH, advantages=advantages)
        return loss.relevant(batch), jax.grad(lambda x: loss({"logprobs": x}, batch)[0])(LOGPROBS)

    advantages = REWARDS * (np.arange(N) > 0)
    relevant, gradient = run(advantages[..., None] * MASK)
    assert np.any(gradient)
    np.testing.assert_array_equal(run(advantages)[0], relevant)
    np.testing.assert_allclose(run(advantages)[1], gradient, atol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda: functional.group_normalised(REWARDS.ravel()),
        lambda: functional.leave_one_out(LOGPROBS),
        lambda: functional.gae(REWARDS, VALUES, MASK),
        lambda: functional.discounted_return(REWARDS[0], MASK[0, 0]),
        lambda: functional.sequence_mean(REWARDS, MASK),
        lambda: functional.sequence_ratio(REWARDS, MASK),
        lambda: functional.clipped_value_error(VALUES, VALUES, REWARDS),
        lambda: functional.dpo_loss(REWARDS, REWARDS[0]),
        lambda: functional.policy_gradient(LOGPROBS, OLD, REWARDS[0], MASK),
    ],
)
def test_an_array_of_the_wrong_rank_is_refused_although_it_would_broadcast(call):
    with pytest.raises(AssertionError, match="Chex"):
        call()
