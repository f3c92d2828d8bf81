"""Surrogate objectives, as a loss for each token. r is the ratio, A the advantage and p the token's probability."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part

Surrogate: TypeAlias = Callable[[Array, Array, Array], Array]
"""`surrogate(ratio, advantages, logprobs)`, elementwise."""

_surrogate = Part.using(role="surrogate", separable=True)


@_surrogate
def unclipped(ratio: Array, advantages: Array, logprobs: Array) -> Array:
    """-r A."""
    return -ratio * advantages


@_surrogate
def reinforce(ratio: Array, advantages: Array, logprobs: Array) -> Array:
    """-A log p, with no ratio."""
    return -advantages * logprobs


@recorded
def clip(low: float = 0.2, high: float | None = None) -> Part:
    """-min(r A, clip(r, 1 - low, 1 + high) A). PPO: Schulman et al. 2017. `high` defaults to `low`; DAPO raises it."""
    upper = low if high is None else high
    require(low > 0 and upper > 0, f"Clip ranges must be above 0, but they are {low} and {upper}. 0.2 is usual.")
    return _surrogate(lambda r, a, logprobs: -jnp.minimum(r * a, jnp.clip(r, 1 - low, 1 + upper) * a))


@recorded
def dual_clip(low: float = 0.2, high: float | None = None, cap: float = 3.0) -> Part:
    """`clip`, and at most -cap A where A < 0. Ye et al. 2020, "Mastering Complex Control in MOBA Games"."""
    require(cap > 1, f"The dual clip's cap must be above 1, but it is {cap}. 3 is usual.")
    inner = clip(low, high)
    return _surrogate(lambda r, a, logprobs: inner(jnp.where(a < 0, jnp.minimum(r, cap), r), a, logprobs))


@recorded
def clipped_weight(low: float = 0.0, high: float = 1.2) -> Part:
    """CISPO: -clip(r, low, high) A log p, with no gradient through r, so that a clipped token keeps its gradient.

    `high` is the bound itself, as in TRL; verl's setting is `high` - 1.
    """
    require(0 <= low <= 1 <= high, f"The range of ratios must contain 1, but it is [{low}, {high}].")
    return _surrogate(lambda r, a, logprobs: -stop_gradient(jnp.clip(r, low, high)) * a * logprobs)


@recorded
def soft_gate(positive: float = 1.0, negative: float = 1.05) -> Part:
    """SAPO: -A (4 / t) sigmoid(t (r - 1)), with the temperature t chosen by the sign of A."""
    require(positive > 0 and negative > 0, f"Temperatures must be above 0, but they are {positive} and {negative}.")

    @_surrogate
    def surrogate(ratio: Array, advantages: Array, logprobs: Array) -> Array:
        temperature = jnp.where(advantages > 0, positive, negative)
        return -advantages * 4 / temperature * jax.nn.sigmoid(temperature * (ratio - 1))

    return surrogate


@recorded
def external(gamma: float = 0.5) -> Part:
    """RL-PLUS, for tokens that the policy did not write: -2p / (p_old + (p_old + 1) / 2) A (1 - p)^gamma.

    The last factor has no gradient. It needs `token_ratio`, from which it recovers p_old.
    """
    require(gamma >= 0, f"gamma must be 0 or more, but it is {gamma}.")

    @_surrogate
    def surrogate(ratio: Array, advantages: Array, logprobs: Array) -> Array:
        p = jnp.exp(logprobs)
        old, novelty = stop_gradient((p / ratio, jnp.maximum(1 - p, 0)))
        return -2 * p / (old + (old + 1) / 2) * advantages * novelty**gamma

    return surrogate


@recorded
def saturating(knee: float = 0.1) -> Part:
    """Critique-GRPO's, for revisions: -A p / (p + knee), with no ratio. The gradient is largest where p = `knee`."""
    require(knee > 0, f"The knee must be above 0, but it is {knee}. 0.1 is usual.")
    return _surrogate(lambda r, a, logprobs: -a * jax.nn.sigmoid(logprobs - jnp.log(knee)))
