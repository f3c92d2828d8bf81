"""From a rollout and the values of a reward's components to a scored batch.

Training, evaluation and strategies all add a reward up here, so they cannot disagree about what it is.
"""

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from jaxrl_llm.extras import Internals
from jaxrl_llm.rewards.base import Reward, Values
from jaxrl_llm.transforms.terms import add_reward, with_turn_rewards
from jaxrl_llm.types import Batch, Origin, Rollout, Score


def to_batch(reward: Reward | None, rollout: Rollout, values: Values, max_new_tokens: int) -> Batch:
    """The batch before any transform, with an environment's rewards added. Unscored samples carry no loss.

    Args:
        reward: None if the rewards came with the data. `values["reward"]` is then the total.
    """
    if reward:
        total, components = reward.scores(values, rollout)
        total, outcome = _with_own_rewards(total, reward.outcome(components), rollout)
    else:
        components = {name: Score.of(value, rollout.valid) for name, value in values.items()}
        total = components.pop("reward")
        outcome = None
    has_loss = total.valid | (rollout.origin == Origin.DATA.value)
    batch = Batch(
        prompts=rollout.prompts,
        tokens=rollout.tokens,
        length=rollout.length,
        mask=rollout.written & has_loss[..., None],
        reward=total,
        rewards=components,
        outcome=outcome,
        sampler_logprobs=rollout.logprobs if reward else None,
        origin=rollout.origin,
        finished=rollout.finished,
        segments=rollout.turn,
        extras=rollout.extras,
        max_new_tokens=max_new_tokens,
    )
    batch = with_turn_rewards(batch)
    spans = batch.episode.span_rewards
    return batch if spans is None else add_reward(batch, "spans", spans)


def reward_and_outcome(batch: Batch) -> tuple[Float[Array, "B G"], Float[Array, "B G"]]:
    """Each response's whole reward, and the part of it that says whether it is right. NaN means unscored."""
    reward = batch.need("reward")
    outcome = batch.outcome or reward
    blank = jnp.full(batch.length.shape, jnp.nan)
    return jnp.where(reward.valid, reward.value, blank), jnp.where(outcome.valid, outcome.value, blank)


def _with_own_rewards(total: Score, outcome: Score, rollout: Rollout) -> tuple[Score, Score]:
    """A reward that a strategy gave an episode replaces the total, and the outcome too if there is none."""
    own_rewards = Internals.of(rollout.extras).own_rewards
    if own_rewards is None:
        return total, outcome
    values, is_given = own_rewards
    own = Score.of(values, rollout.valid)
    return optax.tree.where(is_given, own, total), optax.tree.where(is_given & ~outcome.valid, own, outcome)
