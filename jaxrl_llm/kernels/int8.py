"""Arrays in 8-bit integers, with a scale for each row, for the sampler's weights and cache."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxrl_llm.errors import UserError

# Plain "absmax" maps the largest magnitude to 127.5, where the last bit of the input decides how it is rounded.
_TO_127 = f"absmax,{127.5 / 127}"


class Int8(NamedTuple):
    """Stands for `values * scales[..., None]`."""

    values: Int[Array, "... I"]
    scales: Float[Array, "..."]
    """Their type is the one that the values are multiplied in."""

    @property
    def dtype(self) -> jnp.dtype:
        return self.scales.dtype


def quantize(x: Float[Array, "... I"]) -> Int8:
    """Rounds each row symmetrically, so that its largest magnitude becomes 127."""
    try:
        import qwix
    except ImportError:
        raise UserError("The int8 sampler needs the package `qwix`. Run: pip install qwix") from None

    rows = range(x.ndim - 1)
    found = qwix.quantize(x.astype(jnp.float32), jnp.int8, channelwise_axes=rows, calibration_method=_TO_127)
    return Int8(found.qvalue, found.scale[..., 0].astype(x.dtype))
