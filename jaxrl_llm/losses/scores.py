"""Losses that train a reward model, and leave the policy alone. s is a response's score under a `scorer`.

Each reports `pairs/accuracy`, the share of a group's pairs that s puts in the order of their rewards, with a tie as
one half. Those with labels also report `labels/accuracy`. Each `.../count` says how many there were.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from jaxrl_llm import masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require, unknown
from jaxrl_llm.losses.base import Loss, Outputs, Result, has_tokens, term
from jaxrl_llm.losses.preference import compared, gaps, ordered_pairs
from jaxrl_llm.parts import IMPLICIT_PRM, PRM, REWARD_MODEL, Model, Part, traits
from jaxrl_llm.types import Batch, Metrics

Scorer: TypeAlias = Callable[[Outputs, Batch], Float[Array, "B G"]]


@recorded
def head_score(*models: Model) -> Part:
    """A response's score for `bradley_terry` or `pointwise`: the score head's output at its end. Of several models it
    is their mean.
    """
    wanted = {f"score/{x.name}": readouts.of(readouts.score, x) for x in models or (REWARD_MODEL,)}

    @Part.using(role="scorer", separable=True, readouts=wanted)
    def scorer(outputs: Outputs, batch: Batch) -> Array:
        return jnp.stack([readouts.at_end(outputs[name], batch.mask) for name in wanted]).mean(axis=0)

    return scorer


@recorded
def implicit_score(beta: float = 0.05, model: Model = IMPLICIT_PRM) -> Part:
    """A response's score for `bradley_terry` or `pointwise`: beta * the sum of log(p / p_ref) over its tokens, with p
    from the language model `model`.
    """
    require(beta > 0, f"beta must be above 0, but it is {beta}. 0.05 is usual.")
    name = f"logprobs/{model.name}"

    @Part.using(
        role="scorer", separable=True, uses_reference=True, readouts={name: readouts.of(readouts.logprobs, model)}
    )
    def scorer(outputs: Outputs, batch: Batch) -> Array:
        return beta * masked.total(outputs[name] - batch.need("ref_logprobs"), batch.mask, axis=-1)

    return scorer


_HEAD = head_score()


@recorded
def bradley_terry(scorer: Scorer = _HEAD, margin: float = 0.0, centre: float = 0.0) -> Loss:
    """The usual loss of a reward model with scores s: the mean of -log sigmoid(s_w - s_l - margin) + centre (s_w +
    s_l)^2 over the pairs in which w beats l.
    """
    require(centre >= 0, f"centre must be 0 or more, but it is {centre}.")

    @term(Part.of(scorer, "scorer"), uses_policy=False, group_size=2, relevant=compared)
    def loss(outputs: Outputs, batch: Batch) -> Result:
        s = scorer(outputs, batch)
        errors = centre * jnp.square(s[:, :, None] + s[:, None, :]) - jax.nn.log_sigmoid(gaps(s) - margin)
        return masked.mean(errors, ordered_pairs(batch)), _pair_metrics(s, batch)

    return loss


@recorded
def pointwise(scorer: Scorer = _HEAD, regress: bool = False) -> Loss:
    """A loss for a reward model with scores s: the mean cross-entropy of sigmoid(s) with a response's being right. With
    `regress` it is the mean of (s - reward)^2.
    """

    @term(Part.of(scorer, "scorer"), uses_policy=False, separable=True)
    def loss(outputs: Outputs, batch: Batch) -> Result:
        s, target = scorer(outputs, batch), batch.need("reward") if regress else batch.verdict
        counts, metrics = target.valid & has_tokens(batch), _pair_metrics(s, batch)
        if regress:
            return masked.mean(jnp.square(s - target.value), counts), metrics
        errors = optax.sigmoid_binary_cross_entropy(s, target.value)
        return masked.mean(errors, counts), metrics | _label_metrics(s, target.value, counts)

    return loss


@recorded
def attribute_regression(attributes: Sequence[str], model: Model = REWARD_MODEL) -> Loss:
    """A loss for a reward model with several heads: The mean over heads of the mean of (head k's score - the response's
    score named `attributes[k]`)^2.

    The name "reward" stands for the whole reward. A response that lacks a score is left out of that head's mean.
    """
    require(len(attributes) >= 1 and not isinstance(attributes, str), "Give a list of the scores' names.")
    name = f"scores/{model.name}"

    @term(uses_policy=False, separable=True, readouts={name: readouts.of(readouts.scores, model)})
    def loss(outputs: Outputs, batch: Batch) -> Result:
        known, errors, heads = {"reward": batch.need("reward")} | batch.rewards, [], outputs[name].shape[-1]
        require(heads == len(attributes), f"'{model.name}' has {heads} heads, but the attributes are {attributes}.")
        for head, key in enumerate(attributes):
            if key not in known:
                raise unknown("attribute", key, known, "Give the responses a score of that name.")
            found = readouts.at_end(outputs[name][..., head], batch.mask) - known[key].value
            errors.append(masked.mean(jnp.square(found), known[key].valid & has_tokens(batch)))
        return jnp.stack(errors).mean(), {f"error/{key}": x for key, x in zip(attributes, errors, strict=True)}

    return loss


@recorded
def step_classifier(model: Model = PRM) -> Loss:
    """A loss for a process reward model: the mean cross-entropy of sigmoid(the score at a step's last token) with the
    step's label, which may be soft.

    In a pair, s is the lowest score of a labelled step.
    """
    name, requires = (
        f"score/{model.name}",
        {traits.STEP_LABELS: "its loss needs them. Add `given_step_labels()` or `estimated_step_labels()`."},
    )

    @term(uses_policy=False, separable=True, readouts={name: readouts.of(readouts.score, model)}, requires=requires)
    def loss(outputs: Outputs, batch: Batch) -> Result:
        counts = batch.mask & ~jnp.isnan(batch.step_labels)
        logits, labels = (jnp.where(counts, x, 0.0) for x in (outputs[name], batch.step_labels))
        lowest = jnp.min(logits, axis=-1, where=counts, initial=jnp.finfo(jnp.float32).max)
        metrics = _pair_metrics(lowest, batch.only(counts.any(axis=-1))) | _label_metrics(logits, labels, counts)
        return masked.mean(optax.sigmoid_binary_cross_entropy(logits, labels), counts), metrics

    return loss


@recorded
def pair_accuracy(scorer: Scorer = _HEAD) -> Loss:
    """A loss of 0 that reports how often a score orders pairs rightly. Of a sum of losses, the first term's metrics are
    logged.
    """
    declare = term(Part.of(scorer, "scorer"), uses_policy=False, separable=True, relevant=compared)
    return declare(lambda outputs, batch: (jnp.float32(0), _pair_metrics(scorer(outputs, batch), batch)))


def _pair_metrics(scores: Float[Array, "B G"], batch: Batch) -> Metrics:
    pairs = ordered_pairs(batch)
    return {"pairs/accuracy": masked.mean(jnp.heaviside(gaps(scores), 0.5), pairs), "pairs/count": pairs.sum()}


def _label_metrics(logits: Array, labels: Array, counts: Array) -> Metrics:
    hits = jnp.heaviside(jnp.where(labels >= 0.5, logits, -logits), 0.5)
    return {"labels/accuracy": masked.mean(hits, counts), "labels/count": counts.sum()}
