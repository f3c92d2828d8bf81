"""Objectives that fit log-ratios to a target, instead of following a surrogate."""

import jax
import jax.numpy as jnp
import optax

from jaxrl_llm import masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.functional import log_ratio
from jaxrl_llm.losses.aggregation import Reduce, token_mean
from jaxrl_llm.losses.base import Loss, Outputs, Result, has_tokens, term
from jaxrl_llm.losses.preference import moved_from
from jaxrl_llm.losses.ratios import ONE_ADVANTAGE
from jaxrl_llm.parts import traits
from jaxrl_llm.types import Batch


@recorded
def outcome_regression(beta: float = 1.0, balance: bool = True) -> Loss:
    """PACS: the cross-entropy of being right with the logit u - the group's other u, where u = beta log(p / p_old).

    With `balance`, a group's right and wrong responses weigh the same. The anchor is the old policy, as in the
    authors' code; the paper has a reference that is refreshed.
    """
    require(beta > 0, f"beta must be above 0, but it is {beta}.")

    @term(group_size=2, refuses={traits.SHAPED: "PACS looks only at whether a response is right."})
    def loss(outputs: Outputs, batch: Batch) -> Result:
        counts = has_tokens(batch) & batch.verdict.valid
        size, labels = counts.sum(axis=1, keepdims=True), batch.verdict.value
        scores = beta * moved_from("old_logprobs", outputs, batch)
        logits = (scores - masked.mean(scores, counts, axis=1, keepdims=True)) * size / jnp.maximum(size - 1, 1)
        right = masked.total(labels, counts, axis=1, keepdims=True)
        alike = jnp.where(labels > 0, right, size - right)
        weights = jnp.where(balance & (alike < size), masked.divide(size / 2, alike), 1.0)
        return masked.mean(weights * optax.sigmoid_binary_cross_entropy(logits, labels), counts), {}

    return loss


@recorded
def uniform_bellman(scale: float = 1.0, lookahead: float = 1.0, reduce: Reduce = token_mean) -> Loss:
    """ROVER: (Q_t - A - lookahead * the plain mean over all ids of Q_(t+1))^2, where Q = scale log(p / p_old).

    The target has no gradient.
    """
    require(scale > 0, f"The scale must be above 0, but it is {scale}.")
    mean = {"mean_logprob": readouts.mean_logprob}

    @term(reduce, separable=True, readouts=mean, reads=mean, uses_advantages=True)
    def loss(outputs: Outputs, batch: Batch) -> Result:
        found = scale * log_ratio(outputs["logprobs"], batch.need("old_logprobs"), batch.mask)
        ahead = masked.following(jax.lax.stop_gradient(outputs["mean_logprob"]) - batch.old["mean_logprob"], batch.mask)
        target = masked.per_token(
            masked.spread(batch.need("advantages"), batch.mask) + lookahead * scale * ahead, batch.mask
        )
        return reduce(jnp.square(found - target), batch), {}

    return loss


@recorded
def advantage_regression(beta: float = 0.1) -> Loss:
    """The loss of direct advantage optimisation: the mean over responses of (advantage / beta - log(p / p_ref))^2 / 2.
    Unconfirmed.
    """
    require(beta > 0, f"beta must be above 0, but it is {beta}.")

    @term(separable=True, uses_reference=True, uses_advantages=True, refuses=ONE_ADVANTAGE)
    def loss(outputs: Outputs, batch: Batch) -> Result:
        target = masked.mean(masked.spread(batch.need("advantages"), batch.mask), batch.mask, axis=-1) / beta
        return masked.mean(jnp.square(target - moved_from("ref_logprobs", outputs, batch)) / 2, has_tokens(batch)), {}

    return loss
