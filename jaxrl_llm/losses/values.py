"""Losses on a value head, and the weight that one gives. V_t is the value before token t is written."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from jaxrl_llm import functional, masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Reduce, sequence_mean, token_mean
from jaxrl_llm.losses.base import Loss, Outputs, Result, has_tokens, term
from jaxrl_llm.parts import CRITIC, POLICY, Model, Part, traits
from jaxrl_llm.types import Batch, Readout


@recorded
def clipped_value(clip: float = 0.2, critic: Model = POLICY, reduce: Reduce = token_mean) -> Loss:
    """PPO's loss for the critic's values V: max((V - return)^2, (V kept within `clip` of its old value - return)^2) /
    2.
    """
    require(clip > 0, f"The value's clip must be above 0, but it is {clip}.")
    requires = {traits.RETURNS: "its value loss needs them. Use the advantage `gae`."}

    @term(
        reduce,
        separable=True,
        readouts=_value(critic),
        reads=_value(critic),
        requires=requires,
        uses_policy=critic == POLICY,
    )
    def loss(outputs: Outputs, batch: Batch) -> Result:
        arrays = outputs["value"], batch.old["value"], masked.spread(batch.need("returns"), batch.mask)
        value, old, returns = (jnp.where(batch.mask, x, 0.0) for x in arrays)
        found = reduce(functional.clipped_value_error(value, old, returns, clip), batch)
        unexplained = masked.divide(*(masked.variance(x, batch.mask).sum() for x in (returns - old, returns)))
        return found, {"value/loss": found, "value/mean": token_mean(value, batch), "value/explained": 1 - unexplained}

    return loss


@recorded
def outcome_classifier(critic: Model = CRITIC) -> Loss:
    """OREAL's loss for its scorer: the cross-entropy of a response's mean value, as a logit, with its being right."""

    @term(separable=True, readouts=_value(critic))
    def loss(outputs: Outputs, batch: Batch) -> Result:
        logits = masked.mean(outputs["value"], batch.mask, axis=-1)
        errors = optax.sigmoid_binary_cross_entropy(logits, batch.verdict.value)
        found = masked.mean(errors, has_tokens(batch) & batch.verdict.valid)
        return found, {"value/loss": found}

    return loss


@recorded
def outcome_confidence(critic: Model = CRITIC) -> Part:
    """OREAL's weight: max(2q - 1, 0) in a right response and max(1 - 2q, 0) in a wrong one.

    q is the sigmoid of the mean value up to the token, so all weights are 0 until `outcome_classifier` has trained it.
    """

    @Part.using(role="weight", separable=True, readouts=_value(critic))
    def weight(outputs: Outputs, batch: Batch) -> Array:
        sums = jnp.cumsum(jnp.where(batch.mask, outputs["value"], 0.0), axis=-1)
        belief = 2 * jax.nn.sigmoid(masked.divide(sums, jnp.cumsum(batch.mask, axis=-1))) - 1
        return jnp.maximum(belief * (2 * batch.verdict.value[..., None] - 1), 0)

    return weight


@recorded
def soft_bellman(beta: float = 0.03, critic: Model = CRITIC) -> Loss:
    """OREO's two losses, in their token form. With d = log p - log p_ref and S_t the sum of d from t on:

    The critic's is the mean of (V_t - R + beta S_t)^2, and the policy's is the same with gradient only through d_t.
    """
    require(beta > 0, f"beta must be above 0, but it is {beta}.")

    @term(separable=True, uses_reference=True, readouts=_value(critic))
    def loss(outputs: Outputs, batch: Batch) -> Result:
        batch = batch.only(batch.need("reward").valid)
        moved = jnp.where(batch.mask, outputs["logprobs"] - batch.need("ref_logprobs"), 0.0)
        error = jnp.where(batch.mask, outputs["value"], 0.0) - batch.need("reward").value[..., None]
        error += beta * masked.to_go(stop_gradient(moved), batch.mask)
        value_loss = sequence_mean(jnp.square(error), batch)
        policy_loss = sequence_mean(jnp.square(stop_gradient(error) + beta * (moved - stop_gradient(moved))), batch)
        return value_loss + policy_loss, {"value/loss": value_loss}

    return loss


def _value(critic: Model) -> dict[str, Readout]:
    return {"value": readouts.of(readouts.value, critic)}
