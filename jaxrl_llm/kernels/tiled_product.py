"""A grouped matrix product in plain XLA: a loop over tiles of rows, each of which belongs to one expert.

`lax.ragged_dot` would multiply every row by every expert on a CPU or GPU. Here a tile is half as long as an expert's
average run of rows, and each expert wastes at most one tile, so the arithmetic is about 1.5 times that of the rows.
The number of tiles is fixed, so the host need not wait for a GPU to end the loop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxrl_llm.kernels.backends import round_up
from jaxrl_llm.kernels.matmul import contract


class _Tiles(NamedTuple):
    expert: Int[Array, "tiles"]
    start: Int[Array, "tiles"]
    is_own: Bool[Array, "tiles length 1"]
    """Which rows of the tile are its own. The others are another tile's, or belong to no expert."""


@jax.custom_vjp
def tiled_product(x: Float[Array, "N I"], weights: Float[Array, "E O I"], sizes: Int[Array, "E+1"]) -> Array:
    """An `experts.GroupedProduct` for any platform."""
    return _multiply("ni,oi->no", x, weights, sizes, weights.shape[1])


def _forward(x: Array, weights: Array, sizes: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    return tiled_product(x, weights, sizes), (x, weights, sizes)


def _backward(saved: tuple[Array, Array, Array], d_y: Array) -> tuple[Array, Array, None]:
    x, weights, sizes = saved

    def add_tile(d_weights: Array, tile: _Tiles) -> tuple[Array, None]:
        own_d_y = jnp.where(tile.is_own, _rows(d_y, tile), 0)
        total = d_weights[tile.expert] + contract("no,ni->oi", own_d_y, _rows(x, tile))
        return jax.lax.dynamic_update_index_in_dim(d_weights, total, tile.expert, 0), None

    with jax.named_scope("tiled_weight_gradient"):
        d_weights, _ = jax.lax.scan(add_tile, jnp.zeros(weights.shape, jnp.float32), _tiles(len(x), sizes))
    return _multiply("no,oi->ni", d_y, weights, sizes, x.shape[1]), d_weights.astype(weights.dtype), None


tiled_product.defvjp(_forward, _backward)


def _multiply(subscripts: str, x: Array, weights: Array, sizes: Array, width: int) -> Float[Array, "N width"]:
    def write_tile(y: Array, tile: _Tiles) -> tuple[Array, None]:
        product = contract(subscripts, _rows(x, tile), weights[tile.expert]).astype(y.dtype)
        rows = jnp.where(tile.is_own, product, _rows(y, tile))
        return jax.lax.dynamic_update_slice_in_dim(y, rows, tile.start, 0), None

    with jax.named_scope("tiled_product"):
        return jax.lax.scan(write_tile, jnp.zeros((len(x), width), x.dtype), _tiles(len(x), sizes))[0]


def _rows(x: Array, tile: _Tiles) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, tile.start, len(tile.is_own))


def _tiles(rows: int, sizes: Int[Array, "E+1"]) -> _Tiles:
    """Enough tiles for any routing. Those that this routing does not need have no rows of their own."""
    sizes = sizes[:-1]
    experts = len(sizes)
    length = min(rows, round_up(max(1, rows // (2 * experts)), 16))
    number = jnp.arange(rows // length + experts)

    counts = -(-sizes // length)
    first_tile = jnp.cumsum(counts) - counts
    first_row = jnp.cumsum(sizes) - sizes
    expert = jnp.sum(first_tile <= number[:, None], axis=1) - 1
    begin = first_row[expert] + (number - first_tile[expert]) * length
    end = first_row[expert] + sizes[expert]

    start = jnp.minimum(begin, rows - length)  # No tile reaches past the last row.
    row = start[:, None] + jnp.arange(length)
    is_own = (begin[:, None] <= row) & (row < end[:, None])
    return _Tiles(expert, start, is_own[..., None])
