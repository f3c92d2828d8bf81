"""Drawing from a distribution over a large vocabulary, and finding where to truncate it."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxrl_llm.kernels.backends import round_up

_BLOCK = 128
_BITS_A_PASS = 2


def draw(key: Array, logits: Float[Array, "V"]) -> Int[Array, ""]:
    """One sample from softmax(logits): a block of ids by its mass, then an id within it.

    This is exact, and takes a few hundred random numbers where `jax.random.categorical` takes one for every id.
    """
    blocks, masses = _in_blocks(logits)
    first, second = jax.random.split(key)
    block = jax.random.categorical(first, jnp.log(masses))
    return block * _BLOCK + jax.random.categorical(second, blocks[block])


def logsumexp(logits: Float[Array, "V"]) -> Float[Array, ""]:
    """From the same sums as `draw`, so that a program with both passes over the logits once for them."""
    return logits.max() + jnp.log(_in_blocks(logits)[1].sum())


def _in_blocks(logits: Array) -> tuple[Array, Array]:
    """The logits in rows, and each row's mass relative to the likeliest id's."""
    blocks = jnp.pad(logits, (0, round_up(len(logits), _BLOCK) - len(logits)), constant_values=-jnp.inf)
    blocks = blocks.reshape(-1, _BLOCK)
    return blocks, jnp.exp(blocks - logits.max()).sum(axis=1)


def cutoff(logits: Float[Array, "V"], weights: Float[Array, "V"], wanted: Array | float) -> Float[Array, ""]:
    """The largest logit such that it and all above it have `wanted` of the `weights`, or else the smallest.

    With weights of 1 that is the cut-off of top-k, and with the probabilities that of top-p. It is found exactly, a few
    bits in each pass, by sums alone: nothing is sorted, and a sharded vocabulary is not gathered.
    """
    ranks = _ordered(logits)
    found = jnp.uint32(0)
    for shift in range(32 - _BITS_A_PASS, -1, -_BITS_A_PASS):
        step = jnp.uint32(1 << shift)
        sums = [jnp.sum(weights, where=ranks >= found + n * step) for n in range(1, 2**_BITS_A_PASS)]
        found += step * jnp.sum(jnp.stack(sums) >= wanted, dtype=jnp.uint32)
    return jnp.min(logits, where=ranks >= found, initial=jnp.inf)


def _ordered(x: Array) -> Array:
    """Unsigned integers in the same order as the float32 numbers `x`."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    sign = jnp.uint32(1 << 31)
    return jnp.where(bits >= sign, ~bits, bits | sign)
