"""Advantages from whether responses are right, which is that the reward's outcome is at least 1."""

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import masked
from jaxrl_llm.advantages.base import IGNORES_SHAPING, advantage
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part
from jaxrl_llm.types import Batch


@recorded
def by_correctness(right: float = 0.1, wrong: float = -1.0) -> Part:
    """An advantage that is one constant for right responses and another for wrong ones: (1, 0) is PSR, (0, -1) NSR and
    (0.1, -1) W-REINFORCE.
    """

    @advantage(refuses=IGNORES_SHAPING)
    def estimate(batch: Batch) -> Array:
        return jnp.where(batch.verdict.value > 0, float(right), float(wrong)) * batch.verdict.valid

    return estimate


@recorded
def pass_at_k(k: int = 4, eps: float = 1e-6) -> Part:
    """An advantage that trains for pass@k. The standardised advantage of being in a subset of k responses with a right
    one, averaged over all subsets.

    With n of G wrong and q = 1 - C(n,k) / C(G,k), a right response gets (1 - q) / s and a wrong one
    (1 - q - C(n-1,k-1) / C(G-1,k-1)) / s, where s = sqrt(q (1 - q)) + eps. With fewer than k scored, all get 0.
    """
    require(isinstance(k, int) and k >= 1, f"k must be a whole number from 1 up, but it is {k}.")

    @advantage(group_size=max(k, 2), refuses=IGNORES_SHAPING)
    def estimate(batch: Batch) -> Array:
        verdict = batch.verdict
        count = verdict.valid.sum(axis=1, keepdims=True)
        wrong = count - verdict.value.sum(axis=1, keepdims=True)
        # The chance that each next draw is wrong too, given that those before it were.
        draws = jnp.maximum(wrong - jnp.arange(k), 0) / jnp.maximum(count - jnp.arange(k), 1)
        fails, others_fail = draws.prod(axis=1, keepdims=True), draws[:, 1:].prod(axis=1, keepdims=True)
        found = masked.divide(fails - (verdict.value == 0) * others_fail, jnp.sqrt(fails * (1 - fails)) + eps)
        return jnp.where(verdict.valid & (wrong >= k) & (wrong < count), found, 0.0)

    return estimate
