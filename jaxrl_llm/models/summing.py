"""Adding the gradients of scanned layers to a running sum in place.

Autodiff of a scan stacks its layers' gradients in an array as large as the weights, and only then could they be added
to the sum over microbatches. Here the sum is an input whose cotangent is defined as itself plus the gradient. It is
carried through the scan, so the backward pass adds each layer's gradient as soon as it has it.
"""

from typing import Any

import jax
from jax import Array

from jaxrl_llm.types import Params


@jax.custom_vjp
def tap(sums: Params, layer: Params, depth: Array) -> tuple[Params, Params]:
    """Returns `sums` and `layer`. The layer's gradient goes to entry `depth` of the cotangent of `sums`."""
    return sums, layer


def _tap_backward(depth: Array, cotangents: tuple[Params, Params]) -> tuple[Params, None, None]:
    def add(total: Array, gradient: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(total, total[depth] + gradient, depth, 0)

    return jax.tree.map(add, *cotangents), None, None


tap.defvjp(lambda sums, layer, depth: ((sums, layer), depth), _tap_backward)


@jax.custom_vjp
def seed(result: Any, tapped: Params, sums: Params) -> Any:
    """Returns `result`. The cotangent of `tapped`, which has passed all taps, starts as the values of `sums`."""
    return result


seed.defvjp(lambda result, tapped, sums: (result, sums), lambda sums, cotangent: (cotangent, sums, None))
