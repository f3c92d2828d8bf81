"""The common advantages, estimators and losses as functions of plain arrays, for use in any JAX code.

They know no model and no `Batch`. The parts in `advantages` and `losses` call them, so both give the same numbers.

Rewards are `[B,G]`: G responses to each of B prompts. A reward of NaN marks a response as unscored. Arrays of tokens
are `[B,G,T]` or `[N,T]`, with a boolean `mask` of the same shape for the tokens that count. Whatever lies outside the
mask is ignored, NaN too.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxrl_llm import masked

__all__ = [
    "batch_scaled",
    "clipped_surrogate",
    "clipped_value_error",
    "clipped_weight_surrogate",
    "discounted_return",
    "dpo_loss",
    "gae",
    "group_centred",
    "group_normalised",
    "k1",
    "k2",
    "k3",
    "leave_one_out",
    "log_ratio",
    "policy_gradient",
    "sequence_mean",
    "sequence_ratio",
    "sequence_sum",
    "token_mean",
]

LOG_RATIO_BOUND = 20.0


def group_centred(rewards: Float[Array, "B G"]) -> Float[Array, "B G"]:
    """Each reward minus the mean of its group. It is exactly 0 for an unscored response, and in a group of equals."""
    return masked.centre(*_scored(rewards), axis=1)


def group_normalised(rewards: Float[Array, "B G"], eps: float = 1e-6, ddof: int = 1) -> Float[Array, "B G"]:
    """GRPO's advantage: (R - mean R) / (std R + eps) within each group. The variance divides by n - `ddof`.

    Example:
        >>> jrl.functional.group_normalised(jnp.array([[1.0, 0.0, 0.0, 0.0]])).round(2).tolist()
        [[1.5, -0.5, -0.5, -0.5]]
    """
    return masked.standardise(*_scored(rewards), axis=1, eps=eps, ddof=ddof)


def leave_one_out(rewards: Float[Array, "B G"]) -> Float[Array, "B G"]:
    """RLOO's advantage: each reward minus the mean of the other rewards in its group."""
    count = _scored(rewards)[1].sum(axis=1, keepdims=True)
    return group_centred(rewards) * count / jnp.maximum(count - 1, 1)


def batch_scaled(rewards: Float[Array, "B G"], eps: float = 1e-4) -> Float[Array, "B G"]:
    """Lite-PPO's advantage: (R - the group's mean) / (the standard deviation of all rewards + eps)."""
    return masked.divide(group_centred(rewards), jnp.sqrt(masked.variance(*_scored(rewards))) + eps)


def discounted_return(
    rewards: Float[Array, "*N T"], mask: Bool[Array, "*N T"], gamma: float = 1.0
) -> Float[Array, "*N T"]:
    """G_t = r_t + gamma G_(t+1), from a reward for each token. Masked tokens are stepped over, and get 0."""
    _check_tokens(mask, rewards)
    return masked.to_go(rewards, mask, gamma) * mask


def gae(
    rewards: Float[Array, "*N T"],
    values: Float[Array, "*N T"],
    mask: Bool[Array, "*N T"],
    gamma: float = 1.0,
    lam: float = 0.95,
) -> Float[Array, "*N T"]:
    """Generalised advantage estimation: A_t = r_t + gamma V_(t+1) - V_t + gamma lam A_(t+1).

    `values` holds the critic's estimate before each token is written. After the last token V is 0. Masked tokens are
    stepped over, and get 0.

    Example:
        >>> rewards, values = jnp.array([[0.0, 1.0]]), jnp.array([[0.5, 0.75]])
        >>> jrl.functional.gae(rewards, values, jnp.array([[True, True]]), lam=1.0).tolist()
        [[0.5, 0.25]]
    """
    _check_tokens(mask, rewards, values)
    errors = rewards + gamma * masked.following(values, mask) - values
    return discounted_return(errors, mask, gamma * lam)


def log_ratio(
    logprobs: Float[Array, "*N T"], anchor: Float[Array, "*N T"], mask: Bool[Array, "*N T"]
) -> Float[Array, "*N T"]:
    """`logprobs - anchor` in float32. It is safe to exponentiate: within +-20, and 0 outside the mask."""
    chex.assert_equal_shape([logprobs, anchor, mask])
    difference = jnp.where(mask, logprobs.astype(jnp.float32) - anchor.astype(jnp.float32), 0.0)
    return jnp.clip(difference, -LOG_RATIO_BOUND, LOG_RATIO_BOUND)


def sequence_ratio(log_ratios: Float[Array, "*N T"], mask: Bool[Array, "*N T"]) -> Float[Array, "*N T"]:
    """GSPO's importance ratio: on each token, the geometric mean of its response's token ratios."""
    _check_tokens(mask, log_ratios)
    return jnp.broadcast_to(jnp.exp(masked.mean(log_ratios, mask, axis=-1))[..., None], mask.shape)


def k1(d: Array) -> Array:
    """The KL estimator d, where d = log p - log p_ref at a sampled token.

    It is unbiased. As a loss its expected gradient is 0, so it belongs in the reward.
    """
    return d


def k2(d: Array) -> Array:
    """The KL estimator d^2 / 2, where d = log p - log p_ref at a sampled token.

    It is biased, but as a loss its expected gradient is that of KL(policy || reference).
    """
    return jnp.square(d) / 2


def k3(d: Array) -> Array:
    """The KL estimator exp(-d) + d - 1, where d = log p - log p_ref at a sampled token.

    It is unbiased and never negative. As a loss its expected gradient is that of KL(reference || policy).
    """
    return jnp.expm1(-d) + d


def clipped_surrogate(
    ratio: Float[Array, "*N"], advantages: Float[Array, "..."], low: float = 0.2, high: float = 0.2
) -> Float[Array, "*N"]:
    """PPO's loss for each token: -min(r A, clip(r, 1 - low, 1 + high) A).

    `advantages` has one entry for each token, or one for each response.
    """
    advantages = _for_each_token(advantages, ratio)
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - low, 1 + high) * advantages)


def clipped_weight_surrogate(
    ratio: Float[Array, "*N"],
    advantages: Float[Array, "..."],
    logprobs: Float[Array, "*N"],
    low: float = 0.0,
    high: float = 1.2,
) -> Float[Array, "*N"]:
    """CISPO's loss for each token: -clip(r, low, high) A log p, with no gradient through the ratio r.

    `advantages` has one entry for each token, or one for each response.
    """
    chex.assert_equal_shape([ratio, logprobs])
    return -jax.lax.stop_gradient(jnp.clip(ratio, low, high)) * _for_each_token(advantages, ratio) * logprobs


def clipped_value_error(
    values: Float[Array, "*N T"], old_values: Float[Array, "*N T"], returns: Float[Array, "*N T"], clip: float = 0.2
) -> Float[Array, "*N T"]:
    """PPO's value loss for each token: max((V - return)^2, (V kept within `clip` of its old value - return)^2) / 2."""
    chex.assert_rank(values, {2, 3})
    chex.assert_equal_shape([values, old_values, returns])
    kept = jnp.clip(values, old_values - clip, old_values + clip)
    return jnp.maximum(jnp.square(values - returns), jnp.square(kept - returns)) / 2


def dpo_loss(
    chosen: Float[Array, "*N"], rejected: Float[Array, "*N"], beta: float = 0.1, margin: Array | float = 0.0
) -> Float[Array, "*N"]:
    """DPO's loss for each pair: -log sigmoid(beta (chosen - rejected) - margin).

    `chosen` and `rejected` are each response's log(p / p_ref), summed over its tokens.
    """
    chex.assert_equal_shape([chosen, rejected])
    return -jax.nn.log_sigmoid(beta * chosen - beta * rejected - margin)


def token_mean(values: Float[Array, "*N T"], mask: Bool[Array, "*N T"]) -> Float[Array, ""]:
    """DAPO's aggregation: the mean over all tokens that count, or 0 if there are none."""
    _check_tokens(mask, values)
    return masked.mean(values, mask)


def sequence_mean(values: Float[Array, "*N T"], mask: Bool[Array, "*N T"]) -> Float[Array, ""]:
    """GRPO's aggregation: the mean over each response's tokens, averaged over the responses that have any."""
    _check_tokens(mask, values)
    return masked.mean(masked.mean(values, mask, axis=-1), mask.any(axis=-1))


def sequence_sum(values: Float[Array, "*N T"], mask: Bool[Array, "*N T"]) -> Float[Array, ""]:
    """REINFORCE's aggregation: the sum over each response's tokens, averaged over the responses that have any."""
    _check_tokens(mask, values)
    return masked.mean(masked.total(values, mask, axis=-1), mask.any(axis=-1))


def policy_gradient(
    logprobs: Float[Array, "*N T"],
    old_logprobs: Float[Array, "*N T"],
    advantages: Float[Array, "..."],
    mask: Bool[Array, "*N T"],
    low: float = 0.2,
    high: float = 0.2,
    reduce: Callable[[Array, Array], Array] = token_mean,
) -> Float[Array, ""]:
    """The clipped policy-gradient loss of PPO and GRPO, as one number. Only `logprobs` gets a gradient.

        loss = reduce(-min(r A, clip(r, 1 - low, 1 + high) A)), where r = exp(logprobs - old_logprobs)

    Args:
        logprobs: of the sampled tokens, under the weights that are being trained.
        old_logprobs: of the same tokens, under the weights that sampled them.
        advantages: one for each response, or one for each token.
        mask: the tokens that carry loss.
        low: how far below 1 the ratio may fall before a token's gradient stops.
        high: how far above 1 it may rise.
        reduce: `token_mean`, `sequence_mean` or `sequence_sum`.

    Example:
        >>> logprobs, mask = jnp.full((1, 2, 2), -1.0), jnp.ones((1, 2, 2), bool)
        >>> advantages = jrl.functional.group_centred(jnp.array([[1.0, 0.0]]))
        >>> jax.grad(jrl.functional.policy_gradient)(logprobs, logprobs, advantages, mask).tolist()
        [[[-0.125, -0.125], [0.125, 0.125]]]

    References:
        Schulman et al. 2017, [Proximal Policy Optimization Algorithms](https://arxiv.org/abs/1707.06347)
    """
    _check_tokens(mask, logprobs, old_logprobs)
    old_logprobs, advantages = jax.lax.stop_gradient((old_logprobs, _for_each_token(advantages, mask)))
    ratio = jnp.exp(log_ratio(logprobs, old_logprobs, mask))
    return reduce(clipped_surrogate(ratio, jnp.where(mask, advantages, 0.0), low, high), mask)


def _scored(rewards: Array) -> tuple[Array, Array]:
    """The rewards in float32, with 0 for those that are not finite, and which ones are."""
    chex.assert_rank(rewards, 2)
    values = jnp.asarray(rewards, jnp.float32)
    is_scored = jnp.isfinite(values)
    return jnp.where(is_scored, values, 0.0), is_scored


def _check_tokens(mask: Array, *arrays: Array) -> None:
    chex.assert_rank(mask, {2, 3})
    chex.assert_equal_shape([mask, *arrays])


def _for_each_token(advantages: Array, tokens: Array) -> Array:
    """Advantages of whole responses go on each of their tokens. Plain broadcasting would line up the wrong axes."""
    if jnp.shape(advantages) == tokens.shape:
        return advantages
    chex.assert_shape(advantages, tokens.shape[:-1], custom_message="Give an advantage for each response or token.")
    return jnp.broadcast_to(jnp.asarray(advantages)[..., None], tokens.shape)
