"""From a loss for each token to one number. Responses with no unmasked token are not counted."""

from collections.abc import Callable
from typing import TypeAlias

from jax import Array
from jaxtyping import Float

from jaxrl_llm import functional, masked
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part
from jaxrl_llm.types import Batch

Reduce: TypeAlias = Callable[[Float[Array, "B G T"], Batch], Float[Array, ""]]

_aggregation = Part.using(role="aggregation", separable=True)


@_aggregation
def token_mean(values: Float[Array, "B G T"], batch: Batch) -> Float[Array, ""]:
    """DAPO's aggregation, in which every token of the batch counts alike, so a long response counts for more.

        loss = the sum over all tokens / the number of tokens, or 0 if there are none

    Args:
        values: a loss for each token.
        batch: its `mask` says which tokens count.

    Example:
        >>> loss = jrl.losses.policy_gradient(reduce=jrl.losses.token_mean)
        >>> values, mask = jnp.array([[6.0, 0.0], [0.0, 0.0]]), jnp.array([[True, False], [True, True]])
        >>> float(jrl.functional.token_mean(values, mask))  # The same on plain arrays.
        2.0

    References:
        Yu et al. 2025, [DAPO](https://arxiv.org/abs/2503.14476)
    """
    return functional.token_mean(masked.spread(values, batch.mask), batch.mask)


@_aggregation
def sequence_sum(values: Float[Array, "B G T"], batch: Batch) -> Float[Array, ""]:
    """An aggregation: the sum of the loss over each response's tokens, averaged over responses."""
    return functional.sequence_sum(masked.spread(values, batch.mask), batch.mask)


@_aggregation
def sequence_mean(values: Float[Array, "B G T"], batch: Batch) -> Float[Array, ""]:
    """GRPO's aggregation, in which every response counts alike, so a token of a long one counts for less.

        loss = the mean over responses of the mean over each one's tokens

    Args:
        values: a loss for each token.
        batch: its `mask` says which tokens count.

    Example:
        >>> loss = jrl.losses.policy_gradient(reduce=jrl.losses.sequence_mean)
        >>> values, mask = jnp.array([[6.0, 0.0], [0.0, 0.0]]), jnp.array([[True, False], [True, True]])
        >>> float(jrl.functional.sequence_mean(values, mask))  # The same on plain arrays.
        3.0

    References:
        Shao et al. 2024, [DeepSeekMath](https://arxiv.org/abs/2402.03300)
    """
    return functional.sequence_mean(masked.spread(values, batch.mask), batch.mask)


@_aggregation
def limit_mean(values: Float[Array, "B G T"], batch: Batch) -> Float[Array, ""]:
    """Dr. GRPO's aggregation: `sequence_sum` divided by `max_new_tokens`, so that a response's length does not scale
    its tokens.
    """
    require(bool(batch.max_new_tokens), "limit_mean divides by the sampler's token limit, but this batch has none.")
    return sequence_sum(values, batch) / batch.max_new_tokens
