"""Token weights that compare whole next-token distributions within a group.

They are computed once, before the updates, from the last hidden states. Logits exist for a few positions at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxrl_llm import masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part, Probe, Transform
from jaxrl_llm.types import Batch

_TOKENS_AT_ONCE = 256


class _Group(NamedTuple):
    """The responses to one prompt."""

    tokens: Int[Array, "G T"]
    mask: Bool[Array, "G T"]
    hidden: Float[Array, "G T D"]
    right: Float[Array, "G"]
    """1 for a right response, and otherwise 0."""


@recorded
def hidden_reward(steer: float = 0.1, threshold: float = 0.0) -> Part:
    """A weight for each token from its token hidden reward: [|THR| > threshold] (1 + steer sign(THR)). A positive
    `steer` exploits, and a negative one explores.

    With h a token's hidden state and g = onehot(token) - its distribution, THR is the sum over the group's right
    responses of the mean over their tokens u of <g_u, g> <h_u, h>, negated for a wrong response. The formula comes
    from third-party notes and is unconfirmed; the paper derives its threshold from the data. It holds a V x D matrix.
    """
    require(abs(steer) <= 1 and threshold >= 0, f"THR needs |steer| <= 1 and threshold >= 0, not {steer}, {threshold}.")

    def in_group(group: _Group, model: Probe) -> Array:
        share = masked.divide(group.mask * group.right[:, None], group.mask.sum(axis=-1, keepdims=True))
        pieces = _pieces(jnp.where(group.mask[..., None], group.hidden, 0.0), group.tokens, share)

        def errors(hidden: Array, tokens: Array) -> Array:
            logits = model.logits(hidden)
            return jax.nn.one_hot(tokens, logits.shape[-1]) - jax.nn.softmax(logits)

        def direction(hidden: Array, tokens: Array, share: Array) -> Array:
            return jnp.einsum("gtv,gtd->vd", errors(hidden, tokens), hidden * share[..., None])

        zeros = jnp.zeros(jax.eval_shape(direction, *(x[0] for x in pieces)).shape)
        summed, _ = jax.lax.scan(lambda summed, piece: (summed + direction(*piece), None), zeros, pieces)
        found = jax.lax.map(lambda piece: jnp.sum((errors(*piece[:2]) @ summed) * piece[0], axis=-1), pieces)
        found = _joined(found, group.mask) * (2 * group.right[:, None] - 1)
        return (jnp.abs(found) > threshold) * (1 + steer * jnp.sign(found))

    return _by_group("hidden_reward", in_group)


@recorded
def divergent_positions(most: float = 1.7) -> Part:
    """TW-GRPO's weight for each token: from 1 to `most`, rising with how far the group's distributions at its position
    lie from their mean.

    That distance is the group's mean of the sum over ids of exp(x) - x - 1, x = clip(mean log p - log p, -11, 11); a
    response that has ended counts as uniform. Unlike the authors' code, no gradient flows through the weight.
    """
    require(most >= 1, f"The largest weight must be at least 1, but it is {most}.")

    def in_group(group: _Group, model: Probe) -> Array:
        present = group.mask.any(axis=-1)

        def distance(piece: tuple[Array, ...]) -> Array:
            hidden, mask = piece
            logprobs = jax.nn.log_softmax(model.logits(hidden))
            exists = ~jnp.isneginf(logprobs)
            logprobs = jnp.where(mask[..., None] & exists, logprobs, -jnp.log(exists.sum(axis=-1, keepdims=True)))
            gap = -jnp.clip(masked.centre(logprobs, present[:, None, None], axis=0), -11, 11)
            return masked.mean(jnp.sum(jnp.expm1(gap) - gap, axis=-1), present[:, None], axis=0, keepdims=True)

        hidden = jnp.where(group.mask[..., None], group.hidden, 0.0)
        found, used = _joined(jax.lax.map(distance, _pieces(hidden, group.mask)), group.mask), group.mask.any(axis=0)
        found = jnp.where(used, found - jnp.min(found, where=used, initial=jnp.inf), 0.0)
        return jnp.broadcast_to(1 + (most - 1) * found / (found.max() + 1e-8), group.mask.shape)

    return _by_group("divergent_positions", in_group)


def _by_group(name: str, in_group: Callable[[_Group, Probe], Float[Array, "G T"]]) -> Part:
    def compute(batch: Batch, model: Probe) -> Batch:
        groups = _Group(batch.tokens, batch.mask, batch.old["hidden"], batch.verdict.value)
        weights = jax.lax.map(lambda group: in_group(group, model), groups)
        return replace(batch, extras=batch.extras | {name: weights})

    transform = Transform(compute, reads={"hidden": readouts.hidden}, uses_model=True)
    declare = Part.using(role="weight", separable=True, group_size=2, transforms=(transform,))
    return declare(lambda outputs, batch: batch.note(name))


def _pieces(*arrays: Array) -> tuple[Array, ...]:
    """Each `[G,T,...]` array as `[pieces,G,positions,...]`."""
    group_size, width = arrays[0].shape[:2]
    size = min(max(_TOKENS_AT_ONCE // group_size, 1), width)
    padded = (jnp.pad(x, [(0, 0), (0, -width % size)] + [(0, 0)] * (x.ndim - 2)) for x in arrays)
    return tuple(x.reshape(group_size, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in padded)


def _joined(pieces: Float[Array, "pieces #G positions"], mask: Bool[Array, "G T"]) -> Float[Array, "#G T"]:
    return pieces.swapaxes(0, 1).reshape(pieces.shape[1], -1)[:, : mask.shape[-1]]
