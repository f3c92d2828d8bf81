"""Advantages that take in a process reward model's opinion of each token or step."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import masked, readouts
from jaxrl_llm.advantages.base import advantage, as_advantage
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import IMPLICIT_PRM, Model, Part, traits
from jaxrl_llm.types import Advantage, Batch

_VARIES = (traits.TOKEN_ADVANTAGES,)


@recorded
def with_implicit_rewards(inner: Advantage, beta: float = 0.05, coef: float = 1.0, model: Model = IMPLICIT_PRM) -> Part:
    """PRIME's advantage: the inner one, plus coef * the sum from token t on of (G r - the sum of the group's mean r) /
    (G - 1), where r is a token's implicit reward.

    r = beta log(p / p_ref) of a token under `model`, over the batch's largest |sum of r from a token on| + 1e-6.
    """
    require(beta > 0, f"beta must be above 0, but it is {beta}. 0.05 is usual.")
    name = f"logprobs/{model.name}"
    reads = {name: readouts.of(readouts.logprobs, model)}

    @advantage(inner, reads=reads, uses_reference=True, group_size=2, traits=_VARIES)
    def estimate(batch: Batch) -> Array:
        mask = batch.mask
        r = jnp.where(mask, beta * (batch.old[name] - batch.need("ref_logprobs")), 0.0)
        r /= jnp.abs(masked.to_go(r, mask)).max() + 1e-6
        size = mask.any(axis=-1).sum(axis=1)[:, None, None]
        means = masked.mean(r, mask, axis=-1).sum(axis=1)[:, None, None]
        r = jnp.where(size > 1, masked.divide(size * r - means, size - 1), 0.0)
        return masked.per_token(inner(batch), mask) + coef * masked.to_go(r, mask) * mask

    return estimate


@recorded
def with_progress(inner: Advantage, scores: Callable[[Batch], Array], coef: float = 4.0) -> Part:
    """PAV's advantage: the tokens of step t get the inner one plus coef (q_t - q_(t-1)), where q is a step's score from
    `scores`, such as `step_scores()`.

    The prompt's own q is a baseline that the whole group shares. The group's mean q_1 stands in for it.
    """

    @Part.using(as_advantage(inner), Part.of(scores, "step scores"), role="advantage", group_size=2, traits=_VARIES)
    def estimate(batch: Batch) -> Array:
        mask, q = batch.mask, scores(batch)
        ends = masked.segment_ends(mask, batch.need("segments"))
        first = masked.first(ends)
        start = masked.mean(masked.total(q, first, axis=-1), mask.any(axis=-1), axis=1)[:, None, None]
        before = masked.following(q[..., ::-1], ends[..., ::-1])[..., ::-1]
        progress = masked.to_go(q - jnp.where(first, start, before), ends, 0.0)
        return masked.per_token(inner(batch), mask) + coef * jnp.where(mask, progress, 0.0)

    return estimate
