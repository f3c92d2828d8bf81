"""Sorts the copies of tokens by expert, and moves them to and from that order. Each of T tokens has k copies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


class Routes(NamedTuple):
    """Which copy of a token is in each of N rows that are sorted by expert."""

    copy: Int[Array, "N"]
    """For each row, `token * k + choice`."""
    row: Int[Array, "T k"]
    """For each copy, its row. A copy that is in none of the rows has N or more."""
    sizes: Int[Array, "E+1"]
    """The rows of each expert, and last the rows that belong to no expert on this device."""

    def part(self, start: Array, length: int) -> "Routes":
        """The routes of `length` rows from `start` on. Rows past the last one belong to no expert."""
        copy = jnp.take(self.copy, start + jnp.arange(length), mode="clip")
        row = jnp.where(self.row >= start, self.row - start, length)
        ends = jnp.clip(jnp.cumsum(self.sizes[:-1]) - start, 0, length)
        return Routes(copy, row, jnp.diff(ends, prepend=0, append=length))


def sort_by_expert(expert: Int[Array, "T k"], count: int, by_counting: bool) -> Routes:
    """`expert` is below `count`, or equals it for an expert on another device.

    A TPU's compiler handles the sort `by_counting` far faster than a general one, but it takes `[N, count]` integers.
    """
    flat = expert.reshape(-1)
    goes_to = jax.nn.one_hot(flat, count + 1, dtype=jnp.int32)
    sizes = goes_to.sum(axis=0)
    if by_counting:
        row = jnp.sum(goes_to * (jnp.cumsum(goes_to, axis=0) - 1 + jnp.cumsum(sizes) - sizes), axis=1)
        copy = _inverse(row)
    else:
        copy = jnp.argsort(flat)
        row = _inverse(copy)
    return Routes(copy, row.reshape(expert.shape), sizes)


def _inverse(permutation: Int[Array, "N"]) -> Int[Array, "N"]:
    return jnp.zeros_like(permutation).at[permutation].set(jnp.arange(len(permutation)), unique_indices=True)


# Each of these two is the other's gradient. Autodiff would scatter, which a GPU adds up in no fixed order.
@jax.custom_vjp
def to_rows(x: Float[Array, "T D"], routes: Routes) -> Float[Array, "N D"]:
    """Each row's token."""
    return x[routes.copy // routes.row.shape[1]]


@jax.custom_vjp
def to_tokens(rows: Float[Array, "N D"], routes: Routes) -> Float[Array, "T D"]:
    """The sum of each token's rows, in float32."""
    return jnp.take(rows, routes.row, axis=0, mode="fill", fill_value=0).sum(axis=1, dtype=jnp.float32)


def _to_rows_forward(x: Array, routes: Routes) -> tuple[Array, Routes]:
    return to_rows(x, routes), routes


def _to_rows_backward(routes: Routes, d_rows: Array) -> tuple[Array, None]:
    return to_tokens(d_rows, routes).astype(d_rows.dtype), None


def _to_tokens_forward(rows: Array, routes: Routes) -> tuple[Array, tuple[Routes, Array]]:
    return to_tokens(rows, routes), (routes, jnp.zeros(0, rows.dtype))  # The empty array carries the type.


def _to_tokens_backward(saved: tuple[Routes, Array], d_tokens: Array) -> tuple[Array, None]:
    routes, empty = saved
    return to_rows(d_tokens.astype(empty.dtype), routes), None


to_rows.defvjp(_to_rows_forward, _to_rows_backward)
to_tokens.defvjp(_to_tokens_forward, _to_tokens_backward)
