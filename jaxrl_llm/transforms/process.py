"""Process rewards. `scores(batch)` gives each token q, its step's score from 0 to 1; c is 1 for a right response.

A response with a score of NaN becomes unscored.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxrl_llm import masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import PRM, REWARD_MODEL, Coefficient, Model, Part, Transform, coefficient, traits
from jaxrl_llm.transforms.segments import split_steps
from jaxrl_llm.transforms.terms import add_reward, replace_outcome
from jaxrl_llm.types import Batch

StepScores: TypeAlias = Callable[[Batch], Float[Array, "B G T"]]

_SHAPES = (traits.SHAPED,)


@recorded
def step_scores(model: Model = PRM, separator: str = "\n") -> Part:
    """Scores each step by the sigmoid of `model`'s score at its last token. With no `separator`, steps are turns."""
    name, split = f"score/{model.name}", (split_steps(separator),) if separator else ()

    @Part.using(role="step scores", reads={name: readouts.of(readouts.score, model)}, transforms=split)
    def scores(batch: Batch) -> Array:
        return masked.to_go(jax.nn.sigmoid(batch.old[name]), _ends(batch), 0.0)

    return scores


@recorded
def component_scores(name: str) -> Part:
    """Step scores in which all steps get the value of one component of the reward, such as a judge's opinion of the
    reasoning.
    """

    @Part.using(role="step scores")
    def scores(batch: Batch) -> Array:
        found = batch.component(name)
        return masked.per_token(jnp.where(found.valid, found.value, jnp.nan), batch.mask)

    return scores


BY_PRM = step_scores()


@recorded
def clipped_delta(
    scores: StepScores = BY_PRM,
    coef: float = 1.0,
    threshold: float | None = None,
    clip: bool = True,
    delta: bool = True,
) -> Transform:
    """Turns step scores q into rewards. Clip: q becomes min(q - threshold, 0), by default with the group's mean q.
    Delta: step t earns q_t - q_(t+1).

    For Delta the last step's q counts as 0, so the return from a step is its q, and adding steps earns nothing.
    """

    @Transform.using(Part.of(scores, "step scores"), traits=(*_SHAPES, traits.TOKEN_REWARDS))
    def transform(batch: Batch) -> Batch:
        batch, q, ends = _scored(batch, scores)
        if clip:
            usual = masked.mean(q.reshape(len(q), -1), ends.reshape(len(q), -1), axis=1)[:, None, None]
            q = jnp.minimum(q - (usual if threshold is None else threshold), 0)
        if delta:
            q = jnp.where(masked.last(ends), 0.0, q)
            q -= masked.following(q, ends)
        return add_reward(batch, "process", coef * jnp.where(ends, q, 0.0))

    return transform


@recorded
def renormalised(scores: StepScores = BY_PRM) -> Transform:
    """ReNorm: each step but the last earns q + c - 1, at least 0 in a right response and at most 0 in a wrong one."""

    @Transform.using(Part.of(scores, "step scores"), traits=(*_SHAPES, traits.TOKEN_REWARDS))
    def transform(batch: Batch) -> Batch:
        batch, q, ends = _scored(batch, scores)
        return add_reward(
            batch, "process", jnp.where(ends & ~masked.last(ends), q + batch.verdict.value[..., None] - 1, 0)
        )

    return transform


@recorded
def trust_weighted(scores: StepScores = BY_PRM, coef: Coefficient = 0.3) -> Transform:
    """Trust-GRPO's reward: adds coef * trust * a response's mean step score, in groups with both right and wrong
    responses.

    trust = exp(min(0, the mean for the group's right responses - that for its wrong ones)).
    """
    scale = coefficient(coef, "The process reward's coefficient")

    @Transform.using(Part.of(scores, "step scores"), scale, traits=_SHAPES, group_size=2)
    def transform(batch: Batch) -> Batch:
        batch, q, ends = _scored(batch, scores)
        q, right, wrong = masked.mean(q, ends, axis=-1), *_sides(batch)
        lead = masked.mean(q, right, axis=1) - masked.mean(q, wrong, axis=1)
        trust = jnp.exp(jnp.minimum(lead, 0)) * (right.any(axis=1) & wrong.any(axis=1))
        return add_reward(batch, "process", scale(batch) * trust[:, None] * q)

    return transform


@recorded
def flaw_penalty(scores: StepScores = BY_PRM, penalty: float = 1.0, threshold: float = 0.5) -> Transform:
    """FAPO's reward: -1 if wrong; 1 if right, less `penalty` if a step's score is below `threshold`. Wrong responses
    need no step scores.
    """

    @Transform.using(Part.of(scores, "step scores"), traits=_SHAPES)
    def transform(batch: Batch) -> Batch:
        right = batch.verdict.value > 0
        batch, q, ends = _scored(batch, lambda batch: jnp.where(right[..., None], scores(batch), 1.0))
        is_flawed = jnp.any(ends & (q < threshold), axis=-1)
        return replace_outcome(batch, "flaws", jnp.where(right, 1 - penalty * is_flawed, -1.0))

    return transform


@recorded
def process_mix(scores: StepScores = BY_PRM, weight: Coefficient = 0.5) -> Transform:
    """Makes the outcome's share of the reward weight * a response's mean step score + (1 - weight) * the outcome."""
    share = coefficient(weight, "The process reward's weight")

    @Transform.using(Part.of(scores, "step scores"), share, traits=_SHAPES)
    def transform(batch: Batch) -> Batch:
        batch, q, ends = _scored(batch, scores)
        outcome = (batch.outcome or batch.need("reward")).value
        return add_reward(batch, "process", share(batch) * (masked.mean(q, ends, axis=-1) - outcome))

    return transform


@recorded
def consistency_filter(scores: StepScores = BY_PRM, keep: int = 4, most_steps: int = 29) -> Transform:
    """PROF: of each group, keeps `keep` responses, as nearly half right and half wrong as can be.

    It drops the right ones with the lowest mean q, and the wrong ones with the highest. A response of one step, or of
    over `most_steps`, has 10 taken off its mean.
    """
    require(keep >= 2, f"The filter must keep at least 2 responses of a group, not {keep}.")

    @Transform.using(Part.of(scores, "step scores"), group_size=keep + 1)
    def transform(batch: Batch) -> Batch:
        batch, q, ends = _scored(batch, scores)
        (right, wrong), steps = _sides(batch), ends.sum(axis=-1)
        q = masked.mean(q, ends, axis=-1) - 10 * ((steps == 1) | (steps > most_steps))
        rights, wrongs = (side.sum(axis=1, keepdims=True) for side in (right, wrong))
        surplus = jnp.maximum(rights + wrongs - keep, 0)
        dropped = jnp.clip((rights - wrongs + surplus + 1) // 2, 0, surplus)
        return batch.only(
            (right & (masked.rank(q, right) >= dropped)) | (wrong & (masked.rank(-q, wrong) >= surplus - dropped))
        )

    return transform


@recorded
def learned_outcome(model: Model = REWARD_MODEL) -> Transform:
    """The outcome's share of the reward becomes the sigmoid of `model`'s score. Right and wrong stay the verifier's."""
    name = f"score/{model.name}"

    @Transform.using(reads={name: readouts.of(readouts.score, model)}, traits=_SHAPES)
    def transform(batch: Batch) -> Batch:
        return replace_outcome(batch, "learned", jax.nn.sigmoid(readouts.at_end(batch.old[name], batch.mask)))

    return transform


def _ends(batch: Batch) -> Bool[Array, "B G T"]:
    return masked.segment_ends(batch.mask, batch.need("segments"))


def _scored(batch: Batch, scores: StepScores) -> tuple[Batch, Array, Array]:
    """The responses that have scores; those scores; and the steps' last tokens."""
    q = jnp.where(batch.mask, scores(batch), 0.0)
    batch = batch.only(jnp.isfinite(q).all(axis=-1))
    return batch, jnp.where(batch.mask, q, 0.0), _ends(batch)


def _sides(batch: Batch) -> tuple[Array, Array]:
    verdict = batch.verdict
    return verdict.value > 0, verdict.valid & (verdict.value == 0)
