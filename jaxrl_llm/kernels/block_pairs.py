"""Two ways to loop over the pairs of blocks that attention needs. Both take the pairs in the same order.

`queries` is a pytree of arrays whose first axis is the block of queries. `key_sums` passes from each pair to the next.
Both loops return the finished sums of all blocks of queries, stacked, and the last `key_sums`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool


class Accumulation(NamedTuple):
    """How one block of queries adds up what its pairs contribute."""

    start: Callable[[Any], Any]
    """From the block's part of `queries` to its first sums."""
    add: Callable[[Any, Array, Any, Any], tuple[Any, Any]]
    """From that part, the number of a block of keys, the sums and `key_sums` to the next sums and `key_sums`."""
    finish: Callable[[Any], Any]
    """From the block's last sums to its result."""


PairLoop: TypeAlias = Callable[[Bool[Array, "blocks blocks"], Accumulation, Any, Any], tuple[Any, Any]]


def nested_loops(
    needed: Bool[Array, "blocks blocks"], accumulation: Accumulation, queries: Any, key_sums: Any
) -> tuple[Any, Any]:
    """An inner loop for each block of queries, which is copied only once."""
    key_blocks = jnp.argsort(~needed, axis=1)
    counts = needed.sum(axis=1)

    def one_block(key_sums: Any, i: Array) -> tuple[Any, Any]:
        own = _block(queries, i)

        def one_pair(n: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            return accumulation.add(own, key_blocks[i, n], *carry)

        sums, key_sums = jax.lax.fori_loop(0, counts[i], one_pair, (accumulation.start(own), key_sums))
        return key_sums, accumulation.finish(sums)

    key_sums, results = jax.lax.scan(one_block, key_sums, jnp.arange(len(needed)))
    return results, key_sums


def flat_loop(
    needed: Bool[Array, "blocks blocks"], accumulation: Accumulation, queries: Any, key_sums: Any
) -> tuple[Any, Any]:
    """One loop over all pairs. It suits a GPU, where the host waits for the device at each test of a loop's end."""
    query_blocks, key_blocks = jnp.divmod(jnp.argsort(~needed.reshape(-1)), len(needed))

    def one_pair(n: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        all_sums, key_sums = carry
        i = query_blocks[n]
        sums, key_sums = accumulation.add(_block(queries, i), key_blocks[n], _block(all_sums, i), key_sums)
        all_sums = jax.tree.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, i, 0), all_sums, sums)
        return all_sums, key_sums

    all_sums, key_sums = jax.lax.fori_loop(0, needed.sum(), one_pair, (jax.vmap(accumulation.start)(queries), key_sums))
    return jax.vmap(accumulation.finish)(all_sums), key_sums


def _block(arrays: Any, index: Array) -> Any:
    return jax.tree.map(lambda x: x[index], arrays)
