"""Importance ratios between two policies."""

from collections.abc import Callable
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxrl_llm import masked
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part, traits
from jaxrl_llm.types import Batch, Origin

Tokens: TypeAlias = Float[Array, "B G T"]
Ratio: TypeAlias = Callable[[Tokens, Batch], Tokens]
"""`ratio(log_ratio, batch)`: a ratio for each token, from the tokens' log-ratios."""

ONE_ADVANTAGE = {
    traits.TOKEN_ADVANTAGES: "it treats a response as one action, which would average their credit away. "
    "Use an advantage for whole responses, or a ratio for each token such as `sequence_token_ratio`."
}
_LOG_RATIO_BOUND = 20.0
_ratio = Part.using(role="ratio", separable=True)
_whole_ratio = Part.using(role="ratio", separable=True, refuses=ONE_ADVANTAGE)


def bounded(log_ratios: Array) -> Array:
    """Within +-20, and so safe to exponentiate."""
    return jnp.clip(log_ratios, -_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)


def log_ratio(logprobs: Tokens, anchor: Tokens, mask: Bool[Array, "B G T"]) -> Tokens:
    """`logprobs - anchor` in float32, safe to exponentiate: within +-20, and 0 outside `mask` whatever lies there."""
    chex.assert_equal_shape([logprobs, anchor, mask])
    return bounded(jnp.where(mask, logprobs.astype(jnp.float32) - anchor.astype(jnp.float32), 0.0))


def anchor(batch: Batch) -> Tokens:
    """The old log-probabilities; but the sampler's where those come from another context or an earlier step."""
    if batch.origin is None or batch.sampler_logprobs is None:
        return batch.need("old_logprobs")
    is_foreign = (batch.origin == Origin.GUIDED.value) | (batch.origin == Origin.REPLAYED.value)
    return jnp.where(is_foreign[..., None], batch.sampler_logprobs, batch.need("old_logprobs"))


@_ratio
def token_ratio(log_ratios: Tokens, batch: Batch) -> Tokens:
    """Each token's own probability ratio, as in PPO and GRPO."""
    return jnp.exp(log_ratios)


@_whole_ratio
def sequence_ratio(log_ratios: Tokens, batch: Batch) -> Tokens:
    """The geometric mean of a response's token ratios, as in GSPO."""
    return _spread(masked.mean(log_ratios, batch.mask, axis=-1), batch)


@_ratio
def sequence_token_ratio(log_ratios: Tokens, batch: Batch) -> Tokens:
    """GSPO-token: the value of `sequence_ratio` with each token's own gradient, so advantages may differ by token."""
    fixed = jax.lax.stop_gradient(log_ratios)
    return sequence_ratio(fixed, batch) * jnp.exp(log_ratios - fixed)


@_whole_ratio
def product_ratio(log_ratios: Tokens, batch: Batch) -> Tokens:
    """The ratio of whole responses' probabilities, as in RLOO. Aggregate it by `sequence_mean`."""
    return _spread(bounded(masked.total(log_ratios, batch.mask, axis=-1)), batch)


@_ratio
def segment_ratio(log_ratios: Tokens, batch: Batch) -> Tokens:
    """The geometric mean of the token ratios in each turn, step or list item, as in Rank-GRPO."""
    return jnp.exp(masked.segment_mean(log_ratios, batch.mask, batch.need("segments")))


@recorded
def geometric_ratio(limit: float = 0.4) -> Part:
    """GMPO: `sequence_ratio`, with each token's log-ratio cut at `limit` on the side that its advantage favours."""
    require(limit > 0, f"The limit on log-ratios must be above 0, but it is {limit}.")

    @_whole_ratio
    def ratio(log_ratios: Tokens, batch: Batch) -> Tokens:
        sign = jnp.where(batch.need("advantages") < 0, -1.0, 1.0)
        return sequence_ratio(sign * jnp.minimum(sign * log_ratios, limit), batch)

    return ratio


@recorded
def bounded_ratio(low: float = 1e-3, high: float = 1e3) -> Part:
    """Each token's ratio, cut to [low, high] before the surrogate sees it, as in StableReinforce."""
    require(0 < low < 1 < high, f"The range of ratios must contain 1 and not 0, but it is [{low}, {high}].")
    return _ratio(lambda log_ratios, batch: jnp.exp(jnp.clip(log_ratios, jnp.log(low), jnp.log(high))))


def _spread(log_ratios: Float[Array, "B G"], batch: Batch) -> Tokens:
    return jnp.broadcast_to(jnp.exp(log_ratios)[..., None], batch.mask.shape)
