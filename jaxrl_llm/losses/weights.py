"""Constant weights on the tokens' losses. A token with weight 0 still counts in the normaliser."""

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxrl_llm import masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.functional import log_ratio
from jaxrl_llm.losses.base import NEEDS_ADVANTAGES, Outputs
from jaxrl_llm.losses.ratios import Tokens
from jaxrl_llm.parts import Part
from jaxrl_llm.types import Batch

Weight: TypeAlias = Callable[[Outputs, Batch], Float[Array, "B G T"]]


def weigh(values: Tokens, weight: Weight | None, outputs: Outputs, batch: Batch) -> Tokens:
    if weight is None:
        return values
    return values * jax.lax.stop_gradient(jnp.where(batch.mask, masked.spread(weight(outputs, batch), batch.mask), 0.0))


@recorded
def all_of(*weights: Weight) -> Part:
    """A weight for each token's loss that is the product of several others."""
    join = Part.using(*(Part.of(weight, "weight") for weight in weights), role="weight", separable=True)
    return join(lambda outputs, batch: functools.reduce(operator.mul, (weight(outputs, batch) for weight in weights)))


@recorded
def where(selection: Callable[[Batch], Array]) -> Part:
    """A weight of 1 on the responses that `selection` marks, and 0 on the others. Unlike `loss.over(selection)`, it
    leaves the normaliser alone.
    """
    return Part.using(selection, role="weight", separable=True)(
        lambda outputs, batch: selection(batch)[..., None] * 1.0
    )


@recorded
def medium_difficulty(peak: float = 1.8, answers: str = "") -> Part:
    """PC-GRPO's weight: 4 peak p (1 - p) on all the tokens of a group, where p is its share of right responses.

    Where the reward has the component `answers` and that is not negative, p is (its distinct values - 1) / (G - 1).
    """
    require(peak > 0, f"The largest weight must be above 0, but it is {peak}.")

    @Part.using(role="weight", separable=True, group_size=2)
    def weight(outputs: Outputs, batch: Batch) -> Array:
        rate = masked.mean(batch.verdict.value, batch.verdict.valid, axis=1)
        if said := batch.rewards.get(answers):
            counts = said.valid & (said.value >= 0)
            repeats = jnp.tril(said.value[:, :, None] == said.value[:, None], -1) & counts[:, None]
            distinct, size = (counts & ~repeats.any(axis=2)).sum(axis=1), counts.sum(axis=1)
            rate = jnp.where(size > 0, masked.divide(distinct - 1, size - 1), rate)
        return (4 * peak * rate * (1 - rate))[:, None, None]

    return weight


@recorded
def high_entropy(share: float = 0.2, rescale: bool = False) -> Part:
    """A weight that keeps the `share` of the batch's tokens with the highest entropy, and any that tie with the last of
    them.

    With `rescale`, `token_mean` divides by the kept tokens; without it by all, as in TRL.
    """
    _check_share(share)

    @Part.using(role="weight", readouts={"entropy": readouts.entropy})
    def weight(outputs: Outputs, batch: Batch) -> Array:
        entropy = jnp.where(batch.mask, jax.lax.stop_gradient(outputs["entropy"]), jnp.nan)
        least = jnp.nanquantile(entropy, 1 - share)
        kept = entropy >= least - 1e-6 * jnp.abs(least)  # A group's first tokens tie but for rounding.
        return masked.divide(kept, masked.mean(kept, batch.mask)) if rescale else kept * 1.0

    return weight


@recorded
def clip_cov(
    share: float = 2e-4, low: float = 1.0, high: float = 5.0, clip_low: float = 0.2, clip_high: float = 0.2
) -> Part:
    """Clip-Cov: drops max(1, share N) of the batch's N tokens, drawn from those with low < `covariance` < high.

    Tokens that a clip at `clip_low` and `clip_high` has already stopped are not drawn.
    """
    _check_share(share)
    require(low < high, f"The range of covariances is empty: ({low}, {high}).")

    @Part.using(role="weight", requires=NEEDS_ADVANTAGES)
    def weight(outputs: Outputs, batch: Batch) -> Array:
        ratio = jnp.exp(log_ratio(outputs["logprobs"], batch.need("old_logprobs"), batch.mask))
        advantages, found = masked.spread(batch.need("advantages"), batch.mask), covariance(outputs, batch)
        stopped = ((advantages > 0) & (ratio > 1 + clip_high)) | ((advantages < 0) & (ratio < 1 - clip_low))

        def draw(position: Array) -> Array:  # By position, so that more padding does not change the draws.
            return jax.random.uniform(jax.random.fold_in(batch.need("key"), position), batch.mask.shape[:2])

        draws = jax.vmap(draw, out_axes=2)(jnp.arange(batch.mask.shape[-1]))
        candidates = batch.mask & ~stopped & (low < found) & (found < high)
        return 1.0 - masked.highest(draws, candidates, _count(share, batch))

    return weight


@recorded
def high_covariance(share: float = 2e-4) -> Part:
    """A weight that keeps the max(1, share N) of the batch's N tokens with the highest covariance of advantage and
    log-probability. KL-Cov penalises those.
    """
    _check_share(share)
    declare = Part.using(role="weight", requires=NEEDS_ADVANTAGES)
    return declare(lambda o, batch: 1.0 * masked.highest(covariance(o, batch), batch.mask, _count(share, batch)))


def covariance(outputs: Outputs, batch: Batch) -> Tokens:
    """(A - mean A) (log p - mean log p), with means over the batch's tokens."""
    logprobs = jax.lax.stop_gradient(outputs["logprobs"])
    return masked.centre(masked.spread(batch.need("advantages"), batch.mask), batch.mask) * masked.centre(
        logprobs, batch.mask
    )


def _count(share: float, batch: Batch) -> Array:
    return jnp.maximum(jnp.floor(share * batch.mask.sum()), 1)


def _check_share(share: float) -> None:
    require(0 < share <= 1, f"The share of tokens must be above 0 and at most 1, but it is {share}.")
