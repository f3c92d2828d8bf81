"""Methods that use their own episodes again."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import advantages, envs, losses, masked, selections, strategies
from jaxrl_llm.advantages.base import advantage
from jaxrl_llm.recipes.composition import compose
from jaxrl_llm.train import Algorithm
from jaxrl_llm.types import Batch


def arpo(kept: int = 8, memory_bytes: int = 2**24, **changes: Any) -> Algorithm:
    """ARPO: "End-to-End Policy Optimization for GUI Agents with Experience Replay", for text.

    GRPO with `success_replay`. A replayed episode's ratio is against the policy that wrote it. For the paper's choice
    of tasks, add a `difficulty_filter`.
    """
    return compose(
        changes, environment=envs.Grid(), strategy=strategies.success_replay(kept, memory_bytes=memory_bytes)
    )


def rorecomp(share: float = 0.8, horizon: int = 500, **changes: Any) -> Algorithm:
    """RoRecomp: "Enhancing Reasoning Efficiency via Rollout Response Recomposition in Reinforcement Learning".

    GRPO on `recomposed` groups; set `horizon` to the run's steps. Unconfirmed. The responses that waited keep the
    advantage that they had in their whole group, and join a step's update; the paper makes a second one.
    """
    usual = advantages.group_normalised()

    @advantage(usual)
    def estimate(batch: Batch) -> Array:
        stored = masked.mean(batch.note("advantage"), batch.mask, axis=-1)
        return jnp.where(selections.replayed(batch), stored, usual(batch))

    own = dict(advantage=estimate, reduce=losses.token_mean)
    return compose(changes, strategy=strategies.recomposed(share, horizon), **own)


def rest_rl(
    reward: float = 0.9, spread: float = 0.05, most: int = 4, separator: str = "\n", **changes: Any
) -> Algorithm:
    """ReST-GRPO, from "ReST-RL: Achieving Accurate Code Reasoning of LLMs with Optimized Self-Training and Decoding".

    GRPO on the groups whose rewards have a std of at least `spread`, and on further ones `from_best_lines`. Each step
    does that for its own prompts, where the paper gathers a whole set first. Its value model, which serves only for
    decoding, is not included.
    """
    strategy = strategies.from_best_lines(reward, spread, most=most, separator=separator)
    return compose(changes, strategy=strategy, filters=[selections.spread_of_at_least(spread)])
