"""Selections: `selection(batch) -> bool [B,G]`, for `part.over(selection)` and `transforms.keep(selection)`."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from jaxrl_llm import masked
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part, traits
from jaxrl_llm.types import Batch, Origin

__all__ = [
    "advantage_of_at_least",
    "all_but",
    "any_of",
    "bagged",
    "best",
    "from_data",
    "from_other_model",
    "from_policy",
    "guided",
    "in_mixed_group",
    "most_varied",
    "one_of",
    "pass_rate_within",
    "passing",
    "replayed",
    "right",
    "spread_of_at_least",
    "worst",
    "wrong",
]

Marks: TypeAlias = Bool[Array, "B G"]
Selection: TypeAlias = Callable[[Batch], Marks]
_selection = Part.using(role="selection", separable=True)


def _from(origin: Origin, trait: str, source: str) -> Part:
    requires = {trait: f"one of its parts acts only on those. Add `{source}` to its `responses`."}
    return Part(lambda batch: batch.need("origin") == origin.value, separable=True, requires=requires, role="selection")


from_policy = _from(Origin.POLICY, traits.SAMPLES, "sampled()")
"""Marks the policy's own plain samples."""
from_data = _from(Origin.DATA, traits.STORED, "demonstration()")
"""Marks the responses that came with the data."""
from_other_model = _from(Origin.OTHER_MODEL, traits.OTHERS_SAMPLES, "sampled(model=REFERENCE)")
"""Marks the responses that another model than the policy sampled."""


@_selection
def guided(batch: Batch) -> Marks:
    """Marks the responses that were sampled with advice, which their prompt now lacks."""
    return batch.need("origin") == Origin.GUIDED.value


@_selection
def replayed(batch: Batch) -> Marks:
    """Marks the responses that were sampled at an earlier step, and kept for this one."""
    return batch.need("origin") == Origin.REPLAYED.value


@_selection
def right(batch: Batch) -> Marks:
    """Marks the right responses: those whose outcome is at least 1."""
    return batch.verdict.value > 0


@_selection
def wrong(batch: Batch) -> Marks:
    """Marks the scored responses whose outcome is below 1."""
    return batch.verdict.valid & ~right(batch)


@_selection
def best(batch: Batch) -> Marks:
    """Marks the first of each group's responses with the highest reward."""
    return _first_highest(batch.need("reward").value, batch.need("reward").valid)


@_selection
def worst(batch: Batch) -> Marks:
    """Marks the first of each group's responses with the lowest reward."""
    return _first_highest(-batch.need("reward").value, batch.need("reward").valid)


@Part.using(role="selection", separable=True, group_size=2)
def in_mixed_group(batch: Batch) -> Marks:
    """The scored responses of groups whose outcomes are not all equal."""
    outcome = batch.outcome or batch.need("reward")
    return outcome.valid & ~masked.is_constant(outcome.value, outcome.valid, axis=1, keepdims=True)


@recorded
def advantage_of_at_least(size: float) -> Part:
    """The responses in which some token has |A| >= `size`. It belongs among an algorithm's `filters`."""
    declare = Part.using(role="selection", separable=True, requires={traits.ADVANTAGES: "a filter selects by them."})
    return declare(
        lambda batch: jnp.any(
            batch.mask & (jnp.abs(masked.spread(batch.need("advantages"), batch.mask)) >= size), axis=-1
        )
    )


@recorded
def most_varied(share: float = 0.25) -> Part:
    """StarPO-S: the `share` of the groups, and at least one, whose rewards vary most. Ties go to the first."""
    require(0 < share <= 1, f"The share of groups must be above 0 and at most 1, but it is {share}.")

    @Part.using(role="selection", separable=True, group_size=2)
    def selection(batch: Batch) -> Marks:
        reward = batch.need("reward")
        spread, scored = masked.variance(reward.value, reward.valid, axis=1), reward.valid.any(axis=1, keepdims=True)
        return reward.valid & masked.highest(spread, scored, jnp.maximum(jnp.floor(share * scored.sum()), 1))

    return selection


@recorded
def spread_of_at_least(size: float = 0.05) -> Part:
    """The scored responses of groups whose rewards have a population std of at least `size`."""

    @Part.using(role="selection", separable=True, group_size=2)
    def selection(batch: Batch) -> Marks:
        reward = batch.need("reward")
        return reward.valid & (jnp.std(reward.value, axis=1, where=reward.valid, keepdims=True) >= size)

    return selection


@recorded
def pass_rate_within(low: float = 0.2, high: float = 0.8) -> Part:
    """The scored responses of groups whose share of right ones is from `low` to `high`."""
    require(0 <= low <= high <= 1, f"Pass rates need 0 <= low <= high <= 1, but they are {low} and {high}.")

    @Part.using(role="selection", separable=True, group_size=2)
    def selection(batch: Batch) -> Marks:
        rate = masked.mean(batch.verdict.value, batch.verdict.valid, axis=1, keepdims=True)
        return batch.verdict.valid & (rate >= low - 1e-6) & (rate <= high + 1e-6)

    return selection


@recorded
def bagged(seed: int, share: float = 0.8) -> Part:
    """The responses to a random `share` of the data's prompts, which are the same in every epoch."""
    require(0 < share <= 1, f"The share of prompts must be above 0 and at most 1, but it is {share}.")

    @_selection
    def selection(batch: Batch) -> Marks:
        draws = jax.vmap(lambda x: jax.random.uniform(jax.random.fold_in(jax.random.key(seed), x)))(batch.prompts.ids)
        return jnp.broadcast_to((draws < share)[:, None], batch.length.shape)

    return selection


@recorded
def passing(*components: str) -> Part:
    """The scored responses for which each of these components of the reward is at least 1."""

    @_selection
    def passes(batch: Batch) -> Marks:
        return jnp.stack([batch.need("reward").valid, *(batch.component(x).value >= 1 for x in components)]).all(axis=0)

    return passes


@recorded
def one_of(selection: Selection) -> Part:
    """In each group, one of the responses that `selection` marks, drawn at random."""

    @Part.using(selection, role="selection", separable=True)
    def draw(batch: Batch) -> Marks:
        return _first_highest(jax.random.uniform(batch.need("key"), batch.mask.shape[:2]), selection(batch))

    return draw


@recorded
def all_but(selection: Selection) -> Part:
    """The scored responses that `selection` does not mark."""
    declare = Part.using(selection, role="selection", separable=True)
    return declare(lambda batch: batch.need("reward").valid & ~selection(batch))


@recorded
def any_of(*selections: Selection) -> Part:
    """The responses that at least one of `selections` marks."""
    join = Part.using(*selections, role="selection", separable=True)
    return join(lambda batch: jnp.stack([selection(batch) for selection in selections]).any(axis=0))


def _first_highest(values: Array, valid: Marks) -> Marks:
    return masked.first(valid & (values == jnp.max(values, axis=1, where=valid, initial=-jnp.inf, keepdims=True)))
