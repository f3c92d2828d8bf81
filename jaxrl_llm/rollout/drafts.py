"""Guessing a response's next tokens from text that is already there, for speculative decoding."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

NO_TOKEN = -1
LONGEST_MATCH = 4


def draft(text: Int[Array, "C"], recent: Int[Array, "M"], count: int) -> Int[Array, "count"]:
    """The tokens that follow the longest end of `recent` that `text` has, at its last occurrence.

    `NO_TOKEN` separates the sequences in `text` and pads both arrays. It fills the result where there is no guess.
    """
    size = len(text)
    padded = jnp.pad(text, (len(recent), 0), constant_values=NO_TOKEN)
    goes_on, matched = text != NO_TOKEN, jnp.zeros(size, jnp.int32)
    for place in reversed(range(len(recent))):
        goes_on &= (padded[place : place + size] == recent[place]) & (recent[place] != NO_TOKEN)
        matched += goes_on
    longest, start = jnp.divmod(jnp.max(matched * size + jnp.arange(size)), size)
    guess = text.at[start + jnp.arange(count)].get(mode="fill", fill_value=NO_TOKEN)
    return jnp.where(leading(guess != NO_TOKEN) & (longest > 0), guess, NO_TOKEN)


def leading(flags: Array) -> Array:
    """Along the last axis: whether a flag and all before it are set."""
    earlier = jnp.tri(flags.shape[-1], dtype=bool)
    return (flags[..., None, :] | ~earlier).all(axis=-1)
