"""Random keys, all of which are derived from the one key of a run."""

import zlib

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def numbered_key(key_data: ArrayLike, number: ArrayLike) -> Array:
    """The key of a draw or of a step, from `TrainState.key`."""
    return jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(key_data)), number)


def named_key(key: Array, name: str) -> Array:
    """A key for one purpose. The number folded in is larger than any prompt's row, which the sampler folds in."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()) % 2**30 + 2**30)
