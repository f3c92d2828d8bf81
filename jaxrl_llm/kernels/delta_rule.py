"""The gated delta rule (Yang et al., 2024), a token at a time and a chunk at a time.

Each value head has a matrix S. At a token, S decays by exp(g) and gains the outer product of the key k with
u = b (v - S'k). The output is S'q. There are K key heads, each with Q value heads.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxrl_llm.kernels.masks import TokenIds, can_see

CHUNK = 64


class Tokens(NamedTuple):
    """The rule's inputs at each token: q, k, v, g and b above."""

    query: Float[Array, "R L K H"]
    key: Float[Array, "R L K H"]
    value: Float[Array, "R L K Q V"]
    log_decay: Float[Array, "R L K Q"]
    strength: Float[Array, "R L K Q"]


def by_token(tokens: Tokens, state: Float[Array, "R K Q H V"]) -> tuple[Float[Array, "R L K Q V"], Array]:
    """The outputs and the last state, for rows that each go on with one sequence. One token takes no loop."""

    def advance(state: Array, token: Tokens) -> tuple[Array, Array]:
        key = token.key[:, :, None, :, None]
        state *= jnp.exp(token.log_decay)[..., None, None]
        written = token.strength[..., None] * (token.value - jnp.sum(state * key, axis=-2))
        state += key * written[..., None, :]
        return state, jnp.sum(state * token.query[:, :, None, :, None], axis=-2)

    if tokens.key.shape[1] == 1:
        state, output = advance(state, jax.tree.map(lambda x: x[:, 0], tokens))
        return output[:, None], state
    state, outputs = jax.lax.scan(advance, state, jax.tree.map(lambda x: x.swapaxes(0, 1), tokens))
    return outputs.swapaxes(0, 1), state


class _Chunk(NamedTuple):
    """All that is known of a chunk of N tokens before the states that it starts from.

    The axis of size 2 is for the two states that are carried: the running one, and the one at the latest prompt's end.
    """

    query: Float[Array, "R N K H"]
    key: Float[Array, "R N K H"]
    value: Float[Array, "R N K Q V"]
    inherited: Float[Array, "2 R N K Q"]
    """How much of each old state is left at each token."""
    solved: Float[Array, "R K Q N N"]
    """Gives each token's u from the errors that the old states alone would make."""
    scores: Float[Array, "R K Q N N"]
    """How much of each u is in each output."""
    kept: Float[Array, "2 2 R K Q"]
    """How much of each old state is in each new one."""
    added: Float[Array, "2 R N K Q"]
    """How much of what each token writes is in each new state."""


def by_chunk(
    tokens: Tokens, ids: TokenIds, state: Float[Array, "R K Q H V"]
) -> tuple[Float[Array, "R L K Q V"], Array]:
    """The outputs and the last state, for packed rows in which each response forks from its prompt's last state.

    A token's state is made of just the tokens that attention would let it see. Within a chunk that is a mask, so
    prompts and responses may start anywhere. Group 0 goes on from `state`, and any other starts from zero.
    """
    rows, length = ids.group.shape
    size = min(CHUNK, length)

    def padded(x: Array, mode: str) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2), mode)
        return x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    # The padding repeats the last token's place, and neither writes nor decays.
    tokens = Tokens(*(padded(x, "constant") for x in tokens))
    ids = TokenIds(*(padded(x, "edge") for x in ids))
    before_row = TokenIds(group=0, response=-1, position=-1)  # type: ignore[arg-type]
    previous = jax.tree.map(lambda x, first: jnp.roll(x[..., -1:], 1, axis=0).at[0].set(first), ids, before_row)

    def advance(states: Array, chunk: _Chunk) -> tuple[Array, Array]:
        def recalled(x: Array) -> Array:
            return jnp.sum(chunk.inherited[..., None] * jnp.einsum("rnkh,srkqhv->srnkqv", x, states), axis=0)

        written = jnp.einsum("rkqmn,rnkqv->rmkqv", chunk.solved, chunk.value - recalled(chunk.key))
        output = recalled(chunk.query) + jnp.einsum("rkqmn,rnkqv->rmkqv", chunk.scores, written)
        new = jnp.einsum("rnkh,srnkqv->srkqhv", chunk.key, chunk.added[..., None] * written)
        return new + jnp.sum(chunk.kept[..., None, None] * states, axis=1), output

    with jax.named_scope(f"chunks_x{len(ids.group)}"):
        states, outputs = jax.lax.scan(advance, jnp.stack([state, state]), jax.vmap(_prepare)(tokens, ids, previous))
    return outputs.swapaxes(0, 1).reshape(rows, -1, *outputs.shape[3:])[:, :length], states[0]


def _prepare(tokens: Tokens, ids: TokenIds, previous: TokenIds) -> _Chunk:
    """`previous` is the token before the chunk, after which the running state was taken."""
    size = ids.group.shape[1]
    sees = can_see(ids, ids) & jnp.tri(size, dtype=bool)
    continues = can_see(ids, previous)[..., 0]
    is_same_group = (ids.group == previous.group) & (ids.group >= 0)
    sources = jnp.stack([continues, is_same_group & ~continues])

    # The decay since the chunk's start, along each token's own history.
    total = jnp.einsum("rmn,rnkq->rmkq", sees.astype(jnp.float32), tokens.log_decay, precision="highest")
    inherited = sources[..., None, None] * jnp.exp(total)
    by_head = total.transpose(0, 2, 3, 1)
    decay = _exp_where(sees[:, None, None], by_head[..., :, None] - by_head[..., None, :])

    strength = tokens.strength.transpose(0, 2, 3, 1)
    overlap = strength[..., None] * decay * jnp.einsum("rmkh,rnkh->rkmn", tokens.key, tokens.key)[:, :, None]
    solved = _inverse(overlap) * strength[..., None, :]
    scores = decay * jnp.einsum("rmkh,rnkh->rkmn", tokens.query, tokens.key)[:, :, None]

    in_prompt = (sees[:, -1] & (ids.response < 0))[..., None, None]
    prompt_total = jnp.sum(tokens.log_decay, axis=1, where=in_prompt)
    prompt_kept = is_same_group[:, -1, None, None] * jnp.exp(prompt_total)
    kept = jnp.stack([inherited[:, :, -1], jnp.stack([jnp.zeros_like(prompt_kept), prompt_kept])])
    added = jnp.stack([decay[..., -1, :].transpose(0, 3, 1, 2), _exp_where(in_prompt, prompt_total[:, None] - total)])
    return _Chunk(tokens.query, tokens.key, tokens.value, inherited, solved, scores, kept, added)


@jax.custom_jvp
def _inverse(lower: Float[Array, "... N N"]) -> Float[Array, "... N N"]:
    """The inverse of the matrix that has ones on its diagonal and `lower`'s entries below it.

    Each round joins the inverses of neighbouring blocks on the diagonal, by matrix products alone. XLA's own triangular
    solve goes row by row on accelerators, and on a CPU with few cores several at once can wait for each other for ever.
    """
    size = lower.shape[-1]
    row, column = np.indices((size, size))
    inverse = jnp.eye(size) - jnp.where((row % 2 == 1) & (column == row - 1), lower, 0)
    for block in 2 ** np.arange(1, (size - 1).bit_length()):
        is_corner = (row // block % 2 == 1) & (column // block == row // block - 1)
        inverse -= _between(inverse, jnp.where(is_corner, lower, 0))
    return inverse


@_inverse.defjvp
def _inverse_and_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_between(inverse, jnp.tril(tangents[0], -1))


def _between(outer: Array, inner: Array) -> Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


def _exp_where(mask: Bool[Array, "..."], x: Array) -> Array:
    """Masks first, since the other entries can overflow."""
    return jnp.exp(jnp.where(mask, x, -jnp.inf))
