"""A recurrent layer's short convolution and its delta rule: in plain rows, in packed rows, and from a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxrl_llm.kernels import delta_rule
from jaxrl_llm.kernels.masks import TokenIds
from jaxrl_llm.kernels.pages import NO_PAGE


class Signals(NamedTuple):
    """What a layer's projections give for K key heads, each with Q value heads."""

    channels: Float[Array, "R L K C"]
    """Before the convolution: the query, the key, and then the Q values."""
    log_decay: Float[Array, "R L K Q"]
    strength: Float[Array, "R L K Q"]


class StateCache(NamedTuple):
    """One layer's states of S sequences."""

    matrices: Float[Array, "S K Q H V"]
    recent: Float[Array, "S K W C"]
    """The channels of the last tokens, which the convolution still needs."""


class StatePlaces(NamedTuple):
    """Where each row's state lies in a `StateCache`."""

    own: Int[Array, "R"]
    prompt: Int[Array, "R"]
    """The state that the row's first token goes on from; `NO_PAGE` for zero."""


Recur: TypeAlias = Callable[[Signals, Float[Array, "taps K C"], int, Any], tuple[Float[Array, "R L K Q V"], Any]]
"""`recur(signals, filters, key_width, cache)` is to a recurrent layer what `Attend` is to attention."""


def by_key_head(x: Float[Array, "... channels"], heads: int, key_width: int) -> Float[Array, "... K C"]:
    """From all queries, all keys and all values along the last axis, to each key head's own, as in `Signals`."""
    parts = jnp.split(x, [heads * key_width, 2 * heads * key_width], axis=-1)
    return jnp.concatenate([part.reshape(*x.shape[:-1], heads, -1) for part in parts], axis=-1)


def causal_recurrence(signals: Signals, filters: Array, key_width: int, cache: None) -> tuple[Array, None]:
    """The plainest `Recur`: each row is one sequence, taken a token at a time."""
    channels = jnp.pad(signals.channels, ((0, 0), (len(filters) - 1, 0), (0, 0), (0, 0)))
    tokens = _tokens(signals, _convolved(channels, filters), key_width)
    return delta_rule.by_token(tokens, _no_state(tokens))[0], cache


def packed_recurrence(signals: Signals, filters: Array, ids: TokenIds, key_width: int) -> Float[Array, "R L K Q V"]:
    """For packed rows, where each response goes on from its prompt and not from the response before it."""
    predecessor = _predecessors(ids)[..., None, None]
    earlier = signals.channels
    mixed = earlier * filters[-1]
    for tap in filters[-2::-1]:
        earlier = jnp.where(predecessor >= 0, jnp.take_along_axis(earlier, predecessor, axis=1, mode="clip"), 0)
        mixed += earlier * tap
    tokens = _tokens(signals, mixed, key_width)
    return delta_rule.by_chunk(tokens, ids, _no_state(tokens))[0]


def cached_recurrence(
    signals: Signals, filters: Array, cache: StateCache, at: Int[Array, "R L"], places: StatePlaces, key_width: int
) -> tuple[Float[Array, "R L K Q V"], StateCache]:
    """Moves each row's state on by its tokens. `at` is their place in the sequence, and -1 for the padding after them.

    Rows of several tokens are taken in order, since in prefill one may go on from another.
    """

    def advance(cache: StateCache, rows: tuple[Signals, Array, StatePlaces]) -> tuple[StateCache, Array]:
        signals, at, places = rows
        source = jnp.where(at[:, 0] == 0, places.prompt, places.own)
        state, recent = (x.at[source].get(mode="fill", fill_value=0) for x in cache)
        is_real = at >= 0
        signals = jax.tree.map(lambda x: jnp.where(is_real[..., None, None], x, 0), signals)
        channels = jnp.concatenate([recent.swapaxes(1, 2), signals.channels], axis=1)
        tokens = _tokens(signals, _convolved(channels, filters), key_width)
        if at.shape[1] == 1:
            output, state = delta_rule.by_token(tokens, state)
        else:
            one_prompt = TokenIds(jnp.zeros_like(at), jnp.full_like(at, -1), jnp.zeros_like(at))
            output, state = delta_rule.by_chunk(tokens, one_prompt, state)
        last = is_real.sum(axis=1, keepdims=True) + jnp.arange(recent.shape[2])
        recent = jnp.take_along_axis(channels, last[..., None, None], axis=1, mode="clip").swapaxes(1, 2)
        target = jnp.where(is_real[:, 0], places.own, NO_PAGE)
        stored = (x.at[target].set(new, mode="drop") for x, new in zip(cache, (state, recent), strict=True))
        return StateCache(*stored), output

    if at.shape[1] == 1:
        cache, output = advance(cache, (signals, at, places))
        return output, cache
    with jax.named_scope(f"rows_x{len(at)}"):
        cache, outputs = jax.lax.scan(advance, cache, jax.tree.map(lambda x: x[:, None], (signals, at, places)))
    return outputs[:, 0], cache


def _predecessors(ids: TokenIds) -> Int[Array, "R L"]:
    """The index of the token before each in its own sequence, or -1."""
    index = jnp.arange(ids.group.shape[1])
    before = TokenIds(*(jnp.roll(x, 1, axis=1) for x in ids))
    continues = (ids.group == before.group) & (ids.response == before.response)
    prompt_end = jax.lax.cummax(jnp.where((ids.response < 0) & (ids.group >= 0), index, -1), axis=1)
    return jnp.where(ids.position > 0, jnp.where(continues, index - 1, prompt_end), -1)


def _convolved(channels: Array, filters: Array) -> Array:
    """`channels` starts with the tokens before the first one, and the result leaves those out."""
    length = channels.shape[1] - len(filters) + 1
    return jnp.stack([channels[:, n : n + length] * tap for n, tap in enumerate(filters)]).sum(axis=0)


def _tokens(signals: Signals, convolved: Array, key_width: int) -> delta_rule.Tokens:
    def unit(x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)

    query, key, value = jnp.split(jax.nn.silu(convolved), [key_width, 2 * key_width], axis=-1)
    value = value.reshape(*signals.strength.shape, -1)
    return delta_rule.Tokens(unit(query) * key_width**-0.5, unit(key), value, signals.log_decay, signals.strength)


def _no_state(tokens: delta_rule.Tokens) -> Array:
    rows, _, heads, repeats, width = tokens.value.shape
    return jnp.zeros((rows, heads, repeats, tokens.key.shape[-1], width), jnp.float32)
