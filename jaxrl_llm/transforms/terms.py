"""Terms that an algorithm adds to the reward before the advantage is taken. Each is logged as `shaping/NAME`."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxrl_llm import losses, masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Coefficient, Transform, coefficient, traits
from jaxrl_llm.types import Batch, Score

_SHAPES = (traits.SHAPED,)


def add_reward(batch: Batch, name: str, values: Float[Array, "B G ..."]) -> Batch:
    """Adds a component to the reward: one value for each response, or for each token."""
    reward, tokens = batch.need("reward"), batch.token_rewards
    if values.ndim == 3:
        values = jnp.where(batch.mask, values, 0.0)
        tokens, values = values if tokens is None else tokens + values, values.sum(axis=-1)
    return replace(
        batch,
        reward=Score(reward.value + jnp.where(reward.valid, values, 0.0), reward.valid),
        rewards=(batch.rewards or {"reward": reward}) | {name: Score.of(values, reward.valid)},
        outcome=batch.outcome or reward,
        token_rewards=tokens,
        scalars=batch.scalars | {f"shaping/{name}": masked.mean(values, reward.valid)},
    )


def with_turn_rewards(batch: Batch) -> Batch:
    """Adds the environment's rewards, each on its turn's last token. An episode in which one is NaN is unscored."""
    if (rewards := batch.episode.turn_rewards) is None:
        return batch
    turn = batch.need("segments")
    batch = batch.only(jnp.isfinite(rewards).all(axis=-1))
    return add_reward(
        batch, "turns", jnp.where(masked.segment_ends(batch.mask, turn), jnp.take_along_axis(rewards, turn, -1), 0.0)
    )


def replace_outcome(batch: Batch, name: str, values: Float[Array, "B G"]) -> Batch:
    """Puts `values` in the place of the outcome's share of the reward. Its other terms stay."""
    return add_reward(batch, name, values - (batch.outcome or batch.need("reward")).value)


@recorded
def kl_reward(coef: Coefficient, estimator: Callable[[Array], Array] = losses.k1) -> Transform:
    """A KL penalty in the reward: each token's gains -coef * estimator(old - reference log-probability), which has no
    gradient.
    """
    scale = coefficient(coef, "kl_coef")
    requires = {traits.SAMPLES: "only on those does a reward estimate the KL. Put the penalty in the loss."}

    @Transform.using(
        scale, reads={"logprobs": readouts.logprobs}, uses_reference=True, traits=_SHAPES, requires=requires
    )
    def transform(batch: Batch) -> Batch:
        gap = losses.log_ratio(batch.need("old_logprobs"), batch.need("ref_logprobs"), batch.mask)
        return add_reward(batch, "kl", -scale(batch) * estimator(gap))

    return transform


@recorded
def signed() -> Transform:
    """Makes the outcome's share of the reward +1 for a right response and -1 for a wrong one."""
    return Transform.using()(lambda batch: replace_outcome(batch, "sign", 2 * batch.verdict.value - 1))


@recorded
def noise_corrected(false_positive: float = 0.0, false_negative: float = 0.1, forward: bool = False) -> Transform:
    """For a verifier that errs at these rates: (verdict - false_positive) / (1 - both), whose mean is the true reward.

    With `forward` it is verdict - 1 + false_negative. From "Reinforcement Learning with Verifiable yet Noisy Rewards
    under Imperfect Verifiers", by a third party's summary. Both are affine, so most baselines would undo them.
    """
    reliable = 1 - false_positive - false_negative
    require(
        min(false_positive, false_negative) >= 0 and reliable > 0,
        "The two error rates must be 0 or more, and sum to below 1.",
    )
    undoing, fix = (traits.SHIFT_FREE, "raw_reward") if forward else (traits.SCALE_FREE, "group_centred")

    @Transform.using(
        traits=_SHAPES, refuses={undoing: f"that undoes the correction for noise. Use the advantage `{fix}`."}
    )
    def transform(batch: Batch) -> Batch:
        said = batch.verdict.value
        return replace_outcome(
            batch, "noise", said - 1 + false_negative if forward else (said - false_positive) / reliable
        )

    return transform
