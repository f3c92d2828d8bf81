"""Advantages that differ from token to token. Masked tokens, such as a tool's, are stepped over."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxrl_llm import functional, masked, readouts
from jaxrl_llm.advantages.base import advantage
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import POLICY, Model, Part, Transform, traits
from jaxrl_llm.types import Batch

_VARIES = (traits.TOKEN_ADVANTAGES,)


def token_rewards(batch: Batch) -> Float[Array, "B G T"]:
    """The batch's rewards by token: each token's own, and the rest of a response's reward on its last token."""
    own = jnp.where(batch.mask, 0.0 if batch.token_rewards is None else batch.token_rewards, 0.0)
    rest = batch.need("reward").value - own.sum(axis=-1)
    return own + masked.per_token(rest, masked.last(batch.mask))


@recorded
def raw_reward() -> Part:
    """An advantage that is the reward itself, with no baseline."""
    return advantage()(lambda batch: batch.need("reward").value)


@recorded
def discounted_return(gamma: float = 1.0) -> Part:
    """An advantage with no baseline: the discounted sum of the token rewards, A_t = r_t + gamma A_(t+1). Whitened, it
    is REINFORCE++.
    """
    require(0 <= gamma <= 1, f"gamma must be from 0 to 1, but it is {gamma}.")
    return advantage(traits=_VARIES)(
        lambda batch: functional.discounted_return(token_rewards(batch), batch.mask, gamma)
    )


@recorded
def gae(gamma: float = 1.0, lam: float = 0.95, critic: Model = POLICY) -> Part:
    """Generalised advantage estimation, from each token's reward r and a critic's values V.

        A_t = r_t + gamma V_(t+1) - V_t + gamma lam A_(t+1)

    It also sets `batch.returns` to A + V, the critic's targets. `functional.gae` is the same on plain arrays.

    Args:
        gamma: the discount for each token.
        lam: from 0, which trusts the critic wholly, to 1, which uses it only as a baseline.
        critic: the model whose value head gives V: the policy itself, or `parts.CRITIC` for a separate one.

    Example:
        >>> loss = jrl.losses.policy_gradient() + 0.1 * jrl.losses.clipped_value()
        >>> jrl.Algorithm(jrl.advantages.gae(lam=0.9), loss).needs_value_head
        True

    References:
        Schulman et al. 2016, [Generalized Advantage Estimation](https://arxiv.org/abs/1506.02438)
    """
    require(0 <= gamma <= 1 and 0 <= lam <= 1, f"gamma and lam must be from 0 to 1, but they are {gamma} and {lam}.")
    reads = {"value": readouts.of(readouts.value, critic)}

    def estimate(batch: Batch) -> Array:
        return functional.gae(token_rewards(batch), batch.old["value"], batch.mask, gamma, lam)

    def set_returns(batch: Batch) -> Batch:
        return replace(batch, returns=masked.per_token(estimate(batch) + batch.old["value"], batch.mask))

    targets = Transform(set_returns, reads=reads, traits=(traits.RETURNS,))
    requires = {traits.VALUE_LOSS: "GAE's critic would never learn. Add `clipped_value()`."} if critic.trained else {}
    return advantage(reads=reads, traits=_VARIES, transforms=(targets,), requires=requires)(estimate)


@recorded
def rank_normalised(items: int = 20, cumulative: bool = False, length_signal: float = 0.1, eps: float = 1e-4) -> Part:
    """Rank-GRPO: each of a list's `items` segments gets its return, standardised over the group at the same rank.

    The return is the item's token rewards, or with `cumulative` the sum of reward / log2(rank + 1) from it on. Tokens
    after the last item get -`length_signal`; so does the end token, unless the list has the right length.
    """
    require(items >= 1, f"A list must have at least 1 item, not {items}.")
    requires = {traits.TOKEN_REWARDS: "each item of a list needs its own. Add the transform `matching_lines()`."}

    @advantage(group_size=2, traits=_VARIES, requires=requires)
    def estimate(batch: Batch) -> Array:
        segments, mask = batch.need("segments"), batch.mask
        gains = masked.segment_totals(batch.need("token_rewards"), mask, segments, items)
        if cumulative:
            gains = jnp.cumsum((gains / jnp.log2(jnp.arange(items) + 2.0))[..., ::-1], axis=-1)[..., ::-1]
        scored = jnp.broadcast_to(batch.need("reward").valid[..., None], gains.shape)
        found = jnp.take_along_axis(masked.standardise(gains, scored, 1, eps), jnp.clip(segments, 0, items - 1), -1)
        is_end = masked.last(mask) & batch.need("finished")[..., None]
        count = jnp.max(segments + 1, axis=-1, where=mask & ~is_end, initial=0, keepdims=True)
        found = jnp.where(segments < items, found, -length_signal)
        return masked.per_token(jnp.where(is_end, jnp.where(count == items, 1, -1) * length_signal, found), mask)

    return estimate
