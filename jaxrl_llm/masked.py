"""Sums, means and scans that skip masked entries, whatever lies there."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Shaped

__all__ = [
    "centre",
    "divide",
    "first",
    "following",
    "highest",
    "is_constant",
    "last",
    "mean",
    "per_token",
    "rank",
    "segment_ends",
    "segment_mean",
    "segment_totals",
    "standardise",
    "to_go",
    "total",
    "variance",
]


def total(values: ArrayLike, mask: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    """The sum of the values that count."""
    return jnp.where(mask, values, 0.0).sum(axis, keepdims=keepdims)


def mean(values: ArrayLike, mask: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    """The mean of the values that count, or 0 where none does."""
    return total(values, mask, axis, keepdims) / jnp.maximum(mask.sum(axis, keepdims=keepdims), 1)


def is_constant(values: Array, mask: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    """Whether all the values that count are equal."""
    highest = jnp.max(values, axis, where=mask, initial=-jnp.inf, keepdims=keepdims)
    return highest <= jnp.min(values, axis, where=mask, initial=jnp.inf, keepdims=keepdims)


def centre(values: Array, mask: Array, axis: int | None = None) -> Array:
    """Each value minus the mean. Exactly 0 under the mask, and where all values are equal."""
    # The mean of equal numbers can be off by a rounding error, which division by their spread would blow up.
    varies = mask & ~is_constant(values, mask, axis, keepdims=True)
    return jnp.where(varies, values - mean(values, mask, axis, keepdims=True), 0.0)


def variance(values: Array, mask: Array, axis: int | None = None, ddof: int = 1) -> Array:
    """The variance of the values that count, dividing by n - `ddof`. The reduced axes are kept."""
    squares = jnp.square(centre(values, mask, axis)).sum(axis, keepdims=True)
    return squares / jnp.maximum(mask.sum(axis, keepdims=True) - ddof, 1)


def divide(values: ArrayLike, scale: Array) -> Array:
    """`values / scale`, but `values` where the scale is 0."""
    return jnp.divide(values, jnp.where(scale > 0, scale, 1.0))


def standardise(values: Array, mask: Array, axis: int | None = None, eps: float = 1e-6, ddof: int = 1) -> Array:
    """(value - mean) / (standard deviation + eps) of the values that count, and 0 for the others."""
    return divide(centre(values, mask, axis), jnp.sqrt(variance(values, mask, axis, ddof)) + eps)


def rank(values: Array, mask: Array) -> Int[Array, "..."]:
    """Each value's place along the last axis, from the lowest. Ties keep their order, and masked values come last."""
    return jnp.argsort(jnp.argsort(jnp.where(mask, values, jnp.inf), axis=-1), axis=-1)


def highest(values: Array, mask: Array, count: ArrayLike) -> Bool[Array, "..."]:
    """Marks the `count` highest values of the whole array."""
    return mask & (rank(-values.reshape(-1), mask.reshape(-1)).reshape(mask.shape) < count)


def first(mask: Array) -> Bool[Array, "..."]:
    """Marks the first true entry along the last axis."""
    return mask & (jnp.cumsum(mask, axis=-1) == 1)


def last(mask: Array) -> Bool[Array, "..."]:
    """Marks the last true entry along the last axis."""
    return first(mask[..., ::-1])[..., ::-1]


def per_token(values: Float[Array, "B G ..."], mask: Bool[Array, "B G T"]) -> Float[Array, "B G T"]:
    """Puts values for each response, or for each token, on the tokens that count. All others get 0."""
    return jnp.where(mask, values.reshape(*mask.shape[:2], -1), 0.0)


def spread(values: ArrayLike, mask: Bool[Array, "B G T"]) -> Shaped[Array, "B G T"]:
    """Broadcasts to the mask's shape, and takes an array of rank 2 as one value for each response."""
    array = jnp.asarray(values)
    return jnp.broadcast_to(array[..., None] if array.ndim == 2 else array, mask.shape)


def to_go(values: Float[Array, "*N T"], mask: Bool[Array, "*N T"], discount: float = 1.0) -> Float[Array, "*N T"]:
    """The discounted sum from each token on: x_t + discount x_(t+1) + ..., stepping over masked tokens, which get the
    sum from the next token that counts.
    """

    def back(later: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        here = jnp.where(token[1], token[0] + discount * later, later)
        return here, here

    tokens = jnp.moveaxis(values, -1, 0), jnp.moveaxis(mask, -1, 0)
    return jnp.moveaxis(jax.lax.scan(back, jnp.zeros(mask.shape[:-1]), tokens, reverse=True)[1], 0, -1)


def following(values: Float[Array, "*N T"], mask: Bool[Array, "*N T"]) -> Float[Array, "*N T"]:
    """For each token, the value at the next token that counts, or 0 after the last."""
    return jnp.pad(to_go(values, mask, 0.0)[..., 1:], [(0, 0)] * (mask.ndim - 1) + [(0, 1)])


def segment_ends(mask: Array, segments: Int[Array, "B G T"]) -> Bool[Array, "B G T"]:
    """Marks each segment's last token that counts."""
    return mask & (following(segments + 1.0, mask) != segments + 1)


def segment_totals(values: ArrayLike, mask: Array, segments: Int[Array, "B G T"], count: int) -> Float[Array, "B G N"]:
    """The sum of the values in each of a response's first `count` segments."""
    add = jax.vmap(jax.vmap(lambda values, segments: jax.ops.segment_sum(values, segments, count)))
    return add(jnp.where(mask, values, 0.0), jnp.where(mask, segments, count))


def segment_mean(values: Array, mask: Array, segments: Int[Array, "B G T"]) -> Float[Array, "B G T"]:
    """For each token, the mean of the values in its segment."""
    sums, counts = (segment_totals(x, mask, segments, mask.shape[-1]) for x in (values, 1.0))
    return jnp.take_along_axis(divide(sums, counts), jnp.where(mask, segments, 0), axis=-1)


def widened(x: Array, shape: Sequence[int]) -> Array:
    """With zeros after it, in each axis that is shorter than in `shape`. A NumPy array stays one."""
    padding = [(0, max(wanted - size, 0)) for size, wanted in zip(x.shape, shape, strict=True)]
    return x.__array_namespace__().pad(x, padding) if any(after for _, after in padding) else x


def first_places(marked: Array, count: int) -> Array:
    """The indices of the first `count` marked entries of a vector, and then its length. It sorts nothing."""
    rank = jnp.where(marked, jnp.cumsum(marked) - 1, count)
    return jnp.full(count, len(marked), jnp.int32).at[rank].set(jnp.arange(len(marked)), mode="drop")
