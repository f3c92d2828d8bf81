"""Changes to any other advantage."""

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import masked, readouts
from jaxrl_llm.advantages.base import advantage
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part, traits
from jaxrl_llm.types import Advantage, Batch


@recorded
def whitened(inner: Advantage, eps: float = 1e-8, ddof: int = 1) -> Part:
    """The advantage `inner`, standardised over all the batch's tokens: (A - mean) / sqrt(variance + eps). A group with
    equal rewards may then get advantages other than 0.
    """

    @advantage(inner, traits=(traits.SCALE_FREE,))
    def estimate(batch: Batch) -> Array:
        found, mask = inner(batch), batch.mask
        tokens = masked.per_token(found, mask)
        tokens = masked.divide(masked.centre(tokens, mask), jnp.sqrt(masked.variance(tokens, mask, ddof=ddof) + eps))
        return tokens if found.ndim == 3 else masked.total(tokens, masked.first(mask), axis=-1)

    return estimate


@recorded
def without_outliers(inner: Advantage, bound: float = 3.0) -> Part:
    """StableReinforce's advantage: the inner one, but 0 where its size is over `bound`. Those tokens still count in the
    normaliser.
    """
    require(bound > 0, f"The bound on advantages must be above 0, but it is {bound}.")
    return advantage(inner)(lambda batch: jnp.where(jnp.abs(found := inner(batch)) > bound, 0.0, found))


@recorded
def hardness_weighted(inner: Advantage, easiest: float = 1.0, hardest: float = 1.512) -> Part:
    """Confucius3-Math's advantage: the inner one, times a weight that falls linearly with the group's accuracy."""

    @advantage(inner, group_size=2)
    def estimate(batch: Batch) -> Array:
        found, accuracy = inner(batch), masked.mean(batch.verdict.value, batch.verdict.valid, axis=1)
        return found * jnp.expand_dims(hardest + (easiest - hardest) * accuracy, range(1, found.ndim))

    return estimate


@recorded
def with_entropy_bonus(inner: Advantage, coef: float = 0.4, limit: float = 2.0) -> Part:
    """FunRL's advantage: A + coef * min(H, |A| / limit), where A is the inner advantage and H the mean entropy of the
    response's first segment, its reasoning.

    The formula and its defaults come from third-party notes on the paper, and are unconfirmed.
    """
    require(0 <= coef < limit, f"coef must be from 0 to below limit, or A could change sign; they are {coef}, {limit}.")

    @advantage(inner, reads={"entropy": readouts.entropy})
    def estimate(batch: Batch) -> Array:
        found, reasoning = inner(batch), batch.mask & (batch.need("segments") == 0)
        entropy = masked.mean(batch.old["entropy"], reasoning, axis=-1, keepdims=found.ndim == 3)
        return found + coef * jnp.minimum(entropy, jnp.abs(found) / limit)

    return estimate


@recorded
def with_process_kl(inner: Advantage, eta: float = 200.0) -> Part:
    """PRL's advantage: the inner one, minus the sum of (old - reference log-probability) / eta from the last token of
    the present segment on.
    """
    require(eta > 0, f"eta must be above 0, but it is {eta}.")

    @advantage(inner, reads={"logprobs": readouts.logprobs}, uses_reference=True, traits=(traits.TOKEN_ADVANTAGES,))
    def estimate(batch: Batch) -> Array:
        mask, segments = batch.mask, batch.need("segments")
        rest = masked.to_go(batch.need("old_logprobs") - batch.need("ref_logprobs"), mask)
        closes = masked.segment_ends(mask, segments)
        return masked.per_token(inner(batch), mask) - masked.to_go(rest, closes, 0.0) * mask / eta

    return estimate
