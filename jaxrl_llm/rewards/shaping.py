"""Rewards for the form of a response."""

from jax import Array

from jaxrl_llm.errors import unknown
from jaxrl_llm.rewards.base import Reward, jitted, of_form
from jaxrl_llm.types import Rollout


def length() -> Reward:
    """Jitted: minus the share of `max_new_tokens` that the policy wrote, so from -1 to 0, and shorter is better."""
    return of_form(jitted(lambda rollout: -rollout.written.sum(axis=-1) / rollout.max_new_tokens, "length"))


def episode(name: str = "success", most: float | None = None) -> Reward:
    """Jitted: the sum of one of the environment's measures, up to `most`. Its turns' rewards count anyway."""

    def reward(rollout: Rollout) -> Array:
        if name not in (measures := rollout.episode.measures):
            raise unknown("measure", name, measures, "It needs a method with an environment, such as 'ragen'.")
        return measures[name].clip(max=most)

    return jitted(reward, name)


def finished() -> Reward:
    """Jitted: 1 if the response ended by itself, and 0 if it was cut off."""
    return of_form(jitted(lambda rollout: rollout.finished, "finished"))
