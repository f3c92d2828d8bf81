"""A mixture of experts as grouped matrix products. No token is dropped, however unevenly they are routed."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxrl_llm.kernels import hopper_product
from jaxrl_llm.kernels.backends import Backend, round_up
from jaxrl_llm.kernels.matmul import contract
from jaxrl_llm.kernels.routing import Routes, sort_by_expert, to_rows, to_tokens
from jaxrl_llm.kernels.tiled_product import tiled_product

GroupedProduct: TypeAlias = Callable[[Float[Array, "N I"], Float[Array, "E O I"], Int[Array, "E+1"]], Array]
"""Multiplies each run of rows by its expert's transposed matrix. The last run has no expert here, and gives zeros."""

# With no more tokens than this for each device that holds experts, a loop would cost more than it saves.
_FEW_TOKENS = 512
# A device takes this many times its even share of the rows at once.
_HEADROOM = 1.5


class _Operands(NamedTuple):
    """All that the experts' output is differentiated by."""

    x: Float[Array, "T D"]
    shares: Float[Array, "T k"]
    gate: Float[Array, "E F D"]
    up: Float[Array, "E F D"]
    down: Float[Array, "E D F"]


def megablox_product(x: Array, weights: Array, sizes: Array, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import megablox

    rows = 512 if len(x) >= 512 * len(weights) else 128  # A tile that two experts share is computed twice.
    # The backward pass uses the same tiles with the two widths swapped.
    width = min(512, round_up(min(weights.shape[1:]), 128))
    padding = round_up(len(x), rows) - len(x)
    padded, sizes = jnp.pad(x, ((0, padding), (0, 0))), sizes.at[-1].add(padding)
    return megablox.gmm(padded, weights, sizes, x.dtype, (rows, width, width), None, None, True, interpret)[: len(x)]


def mix_experts(
    x: Float[Array, "R L D"],
    chosen: Int[Array, "R L k"],
    shares: Float[Array, "R L k"],
    held: Int[Array, "E"],
    gate_and_up: tuple[Float[Array, "E F D"], Float[Array, "E F D"]],
    down: Float[Array, "E D F"],
    activation: Callable[[Array], Array],
    total: int,
    backend: Backend,
) -> Float[Array, "R L D"]:
    """The part of each token's output that comes from the experts `held`: consecutive ones of `total` in all."""
    rows, length, choices = chosen.shape
    tokens = rows * length
    operands = _Operands(x.reshape(tokens, -1).astype(down.dtype), shares.reshape(tokens, -1), *gate_and_up, down)
    expert = chosen.reshape(tokens, -1) - held[0]
    expert = jnp.where((expert >= 0) & (expert < len(held)), expert, len(held))

    devices = total // len(held)
    has_few_tokens = length == 1 or tokens <= _FEW_TOKENS * devices
    is_tpu = backend.kernels == "tpu"
    product: GroupedProduct
    if is_tpu:
        product = functools.partial(megablox_product, interpret=backend.interpret)
    elif hopper_product.supports(down, backend):
        product = hopper_product.hopper_product
    elif has_few_tokens:
        return _dense_mixture(activation, operands, expert).reshape(x.shape)
    else:
        product = tiled_product

    routes = sort_by_expert(expert, len(held), by_counting=is_tpu)
    mixture = functools.partial(_grouped_mixture, activation, product)
    if is_tpu or has_few_tokens or devices == 1:
        return mixture(operands, routes).reshape(x.shape)
    capacity = round_up(int(_HEADROOM * tokens * choices / devices), 128)
    return _in_parts(mixture, capacity, operands, routes).reshape(x.shape)


def _dense_mixture(
    activation: Callable[[Array], Array], operands: _Operands, expert: Int[Array, "T k"]
) -> Float[Array, "T D"]:
    """Every expert takes every token, with a share of 0 where it was not chosen. Each weight is read once."""
    x, shares, gate_weights, up_weights, down_weights = operands
    is_chosen = expert == jnp.arange(len(down_weights))[:, None, None]
    expert_shares = jnp.where(is_chosen, shares, 0).sum(axis=-1, keepdims=True)
    gate = contract("efd,td->eft", gate_weights, x).astype(x.dtype)
    up = contract("efd,td->eft", up_weights, x).astype(x.dtype)
    hidden = _hidden(activation, gate, up, expert_shares.swapaxes(1, 2))
    outputs = contract("edf,eft->edt", down_weights, hidden).astype(x.dtype)
    return outputs.sum(axis=0, dtype=jnp.float32).T


def _grouped_mixture(
    activation: Callable[[Array], Array], product: GroupedProduct, operands: _Operands, routes: Routes
) -> Float[Array, "T D"]:
    """Each expert takes the rows that `routes` gives it."""
    inputs = to_rows(operands.x, routes)
    # A share belongs to one copy, so to `to_rows` each copy is a token of its own.
    shares = to_rows(operands.shares.reshape(-1, 1), routes._replace(row=routes.row.reshape(-1, 1)))
    gate = product(inputs, operands.gate, routes.sizes)
    up = product(inputs, operands.up, routes.sizes)
    hidden = _hidden(activation, gate, up, shares)
    return to_tokens(product(hidden, operands.down, routes.sizes), routes)


@functools.partial(jax.checkpoint, static_argnums=0)  # The backward pass keeps none of the float32 values.
def _hidden(activation: Callable[[Array], Array], gate: Array, up: Array, shares: Array) -> Array:
    """The input of the down projection. With the shares applied here, no gradient needs that projection's output."""
    return (activation(gate.astype(jnp.float32)) * up.astype(jnp.float32) * shares).astype(gate.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_parts(
    mixture: Callable[[_Operands, Routes], Array], capacity: int, operands: _Operands, routes: Routes
) -> Float[Array, "T D"]:
    """`mixture` on `capacity` rows at a time, until the experts on this device have had all their rows.

    Most rows belong to the experts of other devices. They come last in the order, so they cost no time or memory.
    """

    def add_part(number: Array, output: Array) -> Array:
        return output + mixture(operands, routes.part(number * capacity, capacity))

    return jax.lax.fori_loop(0, _count_parts(routes, capacity), add_part, jnp.zeros(operands.x.shape, jnp.float32))


def _in_parts_forward(
    mixture: Callable[[_Operands, Routes], Array], capacity: int, operands: _Operands, routes: Routes
) -> tuple[Array, tuple[_Operands, Routes]]:
    return _in_parts(mixture, capacity, operands, routes), (operands, routes)


def _in_parts_backward(
    mixture: Callable[[_Operands, Routes], Array], capacity: int, saved: tuple[_Operands, Routes], d_output: Array
) -> tuple[_Operands, None]:
    operands, routes = saved

    def add_part(number: Array, sums: _Operands) -> _Operands:
        part = routes.part(number * capacity, capacity)
        _, pull_back = jax.vjp(lambda operands: mixture(operands, part), operands)
        return jax.tree.map(jnp.add, sums, *pull_back(d_output))

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), operands)
    sums = jax.lax.fori_loop(0, _count_parts(routes, capacity), add_part, zeros)
    return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, operands), None


_in_parts.defvjp(_in_parts_forward, _in_parts_backward)


def _count_parts(routes: Routes, capacity: int) -> Array:
    return -(-routes.sizes[:-1].sum() // capacity)
