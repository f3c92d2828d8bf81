"""Matrix products that take narrow inputs and accumulate in float32, in both directions."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxrl_llm.kernels.int8 import Int8

_FEW_ROWS = 128


def contract(subscripts: str, a: Array, b: Array) -> Array:
    """`einsum` with a float32 result."""
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def project(
    x: Float[Array, "... I"], weight: Float[Array, "O I"] | Int8, narrow: bool = False
) -> Float[Array, "... O"]:
    """`x @ weight.T`, multiplied in the weight's type. The result is float32, or if `narrow` has that type too."""
    if isinstance(weight, Int8):  # An accelerator's product widens each tile as it reads it.
        found = project(x, weight.values.astype(weight.dtype), narrow)
        return found * weight.scales
    rows = x.astype(jnp.float32).reshape(-1, x.shape[-1])
    return _project(narrow, rows, weight).reshape(*x.shape[:-1], -1)


# Autodiff would multiply the float32 cotangent by a widened weight, and lose the speed of the narrow type.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(narrow: bool, x: Array, weight: Array) -> Array:
    dtype = weight.dtype if narrow else jnp.float32

    def on_cpu(x: Array, weight: Array) -> Array:
        found = _weight_on_the_left(x, weight) if len(x) <= _FEW_ROWS else contract("ni,oi->no", x, weight)
        return found.astype(dtype)

    # Accelerators add in float32 either way. Rounding afterwards would have the product write float32 to memory.
    elsewhere = functools.partial(jnp.einsum, "ni,oi->no", preferred_element_type=dtype)
    return jax.lax.platform_dependent(x.astype(weight.dtype), weight, cpu=on_cpu, default=elsewhere)


def _forward(narrow: bool, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _project(narrow, x, weight), (x.astype(weight.dtype), weight)


def _backward(narrow: bool, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weight = saved
    cotangent = cotangent.astype(weight.dtype)
    plain = functools.partial(contract, "no,ni->oi")
    on_cpu = plain if weight.dtype == jnp.float32 else _rows_last
    d_weight = jax.lax.platform_dependent(cotangent, x, cpu=on_cpu, default=plain)
    return contract("no,oi->ni", cotangent, weight), d_weight.astype(weight.dtype)


_project.defvjp(_forward, _backward)


def _weight_on_the_left(x: Array, weight: Array) -> Array:
    """XLA's CPU kernel repacks its right operand on every call. In decoding the activations are far the smaller."""
    return _transposed(contract("oi,in->on", weight, _transposed(x)))


def _rows_last(cotangent: Array, x: Array) -> Array:
    """On CPU a product that contracts its left operand's first axis runs in float32, at half of bfloat16's rate."""
    if cotangent.shape[1] <= x.shape[1]:
        return contract("on,ni->oi", _transposed(cotangent), x)
    return _transposed(contract("in,no->io", _transposed(x), cotangent))


def _transposed(x: Array) -> Array:
    """A transpose that XLA cannot fold back into a product."""
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(x).T)
