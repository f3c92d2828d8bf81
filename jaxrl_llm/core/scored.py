"""The groups that a step will train on, from one round of sampling or from several."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from jaxrl_llm.masked import widened
from jaxrl_llm.rewards.base import Values
from jaxrl_llm.types import Metrics, Rollout


class Scored(NamedTuple):
    """Responses with their rewards: what sampling hands to the update."""

    rollout: Rollout
    values: Values
    """Each of the reward's components, `[B,G]`."""
    metrics: Metrics
    """Of the first round, which no filter has biased. Only the counts of tokens are summed over all rounds."""
    rounds: Int[Array, ""]
    """How many batches of prompts were sampled for it."""
    read: Mapping[str, Array] = {}
    """Readouts that are known already, because their model has programs of its own."""

    @property
    def filled(self) -> Bool[Array, "B"]:
        """Which rows hold a group."""
        return self.rollout.valid.any(axis=1)

    def wants_more(self, most_rounds: int) -> Bool[Array, ""]:
        return (self.rounds < most_rounds) & ~self.filled.all()

    def add(self, new: "Scored", useful: Bool[Array, "B"]) -> "Scored":
        """Puts the `useful` groups of a new round into the free rows, while there are any."""
        rows = jnp.where(useful, self.filled.sum() + jnp.cumsum(useful) - 1, len(useful))

        def put(kept: Array, added: Array) -> Array:  # Rounds may differ in their room for images.
            return widened(jnp.asarray(kept), added.shape).at[rows].set(widened(added, kept.shape), mode="drop")

        def merged(name: str) -> Array:
            if name.startswith("tokens/"):
                return self.metrics[name] + new.metrics[name]
            return jnp.where(self.rounds, self.metrics[name], new.metrics[name])

        rollout, values = jax.tree.map(put, (self.rollout, self.values), (new.rollout, new.values))
        rounds = self.rounds + 1
        metrics = {name: merged(name) for name in new.metrics}
        metrics |= {"refill/rounds": rounds, "refill/filled": rollout.valid.any(axis=1).mean()}
        return Scored(rollout, values, metrics, rounds)
