"""A grouped matrix product for NVIDIA's Hopper GPUs, made of JAX's two Mosaic GPU kernels for ragged products.

The tile sizes are among those that JAX's own tests run. They are not tuned.
"""

import functools
import types
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jaxtyping import Float, Int

from jaxrl_llm.kernels.backends import Backend, round_up

_PIPELINE = dict(block_k=64, max_concurrent_steps=4, grid_block_n=4)
_H100_CORES = 132


def supports(weights: Float[Array, "E O I"], backend: Backend) -> bool:
    is_hopper = backend.kernels == "gpu" and backend.generation == 9 and not backend.interpret
    fills_tiles = all(width % 64 == 0 for width in weights.shape[1:])
    return is_hopper and fills_tiles and weights.dtype == jnp.bfloat16


def hopper_product(x: Float[Array, "N I"], weights: Float[Array, "E O I"], sizes: Int[Array, "E+1"]) -> Array:
    """An `experts.GroupedProduct` that reads the weights where they lie."""
    padding = round_up(len(x), _row_tile(len(x), len(weights))) - len(x)
    return _product(jnp.pad(x, ((0, padding), (0, 0))), weights, sizes[:-1])[: len(x)]


@jax.custom_vjp
def _product(x: Array, weights: Array, sizes: Int[Array, "E"]) -> Array:
    return _multiply(x, weights, sizes, transpose=True)


def _forward(x: Array, weights: Array, sizes: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    return _product(x, weights, sizes), (x, weights, sizes)


def _backward(saved: tuple[Array, Array, Array], d_y: Array) -> tuple[Array, Array, None]:
    x, weights, sizes = saved
    return _multiply(d_y, weights, sizes, transpose=False), _weight_gradient(d_y, x, sizes), None


_product.defvjp(_forward, _backward)


def _multiply(x: Array, weights: Array, sizes: Array, transpose: bool) -> Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    width = weights.shape[1] if transpose else weights.shape[2]
    tiles = dict(block_m=_row_tile(len(x), len(weights)), block_n=_width_tile(width))
    with jax.named_scope("grouped_product"):
        y = _call(functools.partial(ragged_dot, transpose_rhs=transpose), x, weights, sizes, tiles)
    # The kernel never writes the rows after the last expert's, so they may hold anything, even NaN.
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), y, 0)


def _weight_gradient(d_y: Float[Array, "N O"], x: Float[Array, "N I"], sizes: Array) -> Float[Array, "E O I"]:
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    has_gpu = hasattr(jax.devices()[0], "core_count")
    kernel = transposed_ragged_dot if has_gpu else _assuming_an_h100(transposed_ragged_dot)
    tiles = dict(block_m=_width_tile(d_y.shape[1]), block_n=_width_tile(x.shape[1]))
    with jax.named_scope("grouped_weight_gradient"):
        return _call(kernel, d_y, x, sizes, tiles)


def _call(kernel: Callable[..., Array], left: Array, right: Array, sizes: Array, tiles: dict[str, int]) -> Array:
    def run(left: Array, right: Array, sizes: Array) -> Array:
        return kernel(left, right, group_sizes=sizes, **tiles, **_PIPELINE)

    return sequential_vmap(run)(left, right, sizes)


def _assuming_an_h100(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """A copy of `kernel` that can be traced on a machine without a GPU. JAX's own function stays as it is.

    The kernel sizes its grid by `jax.devices()[0].core_count`, which a CPU lacks, and takes no argument for it.
    """
    devices = [types.SimpleNamespace(core_count=_H100_CORES)]
    jax_with_an_h100 = types.SimpleNamespace(**(vars(jax) | {"devices": lambda: devices}))
    return types.FunctionType(kernel.__code__, kernel.__globals__ | {"jax": jax_with_an_h100})


def _row_tile(rows: int, experts: int) -> int:
    """A tile that two experts share is computed twice, so short runs of rows take the shortest tile."""
    return 128 if rows > 256 * experts else 64


def _width_tile(width: int) -> int:
    return 128 if width % 128 == 0 else 64
