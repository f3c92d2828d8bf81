"""An `ArrayEnvironment` inside the sampler's loop. Its observations are fed through the slots like sampled tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxrl_llm.rollout.environments import ArrayEnvironment, Episodes
from jaxrl_llm.types import Prompts, Stop


class EpisodeState(NamedTuple):
    """How each of N episodes has gone."""

    state: Any
    turns: Int[Array, "N"]
    start: Int[Array, "N"]
    """Where its present turn starts. The tokens before that are given."""
    written: Bool[Array, "N T"]
    rewards: Float[Array, "N turns"]
    stop: Int[Array, "N"]
    """ABSENT until a turn has ended it."""

    @classmethod
    def begin(cls, episodes: Episodes, prompts: Prompts, group_size: int, width: int) -> "EpisodeState":
        assert isinstance(episodes.environment, ArrayEnvironment)
        state = jax.tree.map(lambda x: jnp.repeat(x, group_size, axis=0), jax.vmap(episodes.environment.reset)(prompts))
        zeros = jnp.zeros(len(prompts.length) * group_size, jnp.int32)
        return cls(
            state, zeros, zeros, jnp.ones((len(zeros), width), bool), jnp.zeros((len(zeros), episodes.max_turns)), zeros
        )


def respond(
    episodes: Episodes, episode_state: EpisodeState, tokens: Array, length: Array, limit: Array
) -> tuple[EpisodeState, Array]:
    """For one episode whose turn has just ended: its state, and its tokens with the observation after them."""
    assert isinstance(episodes.environment, ArrayEnvironment)
    places = jnp.arange(len(tokens))
    state, feedback = episodes.environment.step(
        episode_state.state, tokens, (places >= episode_state.start) & (places < length)
    )
    start = length + jnp.clip(feedback.length, 1, episodes.max_observation_tokens)
    reasons = [jnp.asarray(feedback.done), episode_state.turns + 1 >= episodes.max_turns, start >= limit]
    stop = jnp.select(reasons, [Stop.FINISHED.value, Stop.TURN_LIMIT.value, Stop.TOKEN_LIMIT.value], Stop.ABSENT.value)
    is_given = (places >= length) & (places < start) & (stop == Stop.ABSENT.value)
    rewards = episode_state.rewards.at[episode_state.turns].set(feedback.reward)
    episode_state = EpisodeState(
        state, episode_state.turns + 1, start, episode_state.written & ~is_given, rewards, stop
    )
    return episode_state, jnp.where(is_given, jnp.asarray(feedback.tokens).at[places - length].get(mode="clip"), tokens)
