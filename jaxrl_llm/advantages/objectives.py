"""Advantages for several objectives, which are named components of the reward."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm import masked
from jaxrl_llm.advantages.base import advantage, as_advantage
from jaxrl_llm.advantages.group import group_normalised
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Part, Transform
from jaxrl_llm.types import Advantage, Batch

_GRPO = group_normalised()


@recorded
def of_component(name: str, inner: Advantage = _GRPO) -> Part:
    """The advantage `inner`, computed as if the reward were only its component of this name."""
    return as_advantage(inner).seeing(lambda batch: replace(batch, reward=batch.component(name), token_rewards=None))


@recorded
def pareto(objectives: Sequence[str], inner: Advantage = _GRPO) -> Part:
    """PAMA: the least of the objectives' advantages, and at least 0, so only what they all favour is reinforced."""
    require(len(objectives) >= 1 and not isinstance(objectives, str), "Give a list of the objectives' names.")
    each = [of_component(name, inner) for name in objectives]
    return advantage(*each)(lambda batch: jnp.maximum(jnp.stack([part(batch) for part in each]).min(axis=0), 0))


@recorded
def lagrangian(
    targets: Mapping[str, float],
    inner: Advantage = _GRPO,
    rate: float = 0.01,
    momentum: float = 0.1,
    equal: bool = False,
) -> Part:
    """An advantage for constrained rewards: (K - sum of l_k) A + sum of l_k A_k, where A is the whole reward's
    advantage and A_k that of component k.

    l_k = sigmoid(z_k) holds component k at its target or above; with `equal` it is tanh(z_k), and holds it there.
    After each step z descends l_k (its mean - its target). Each l_k is logged as `multiplier/NAME`.
    """
    require(bool(targets) and rate > 0, "Give at least one component's target, and a rate above 0.")
    each, squash, optimizer = (
        {k: of_component(k, inner) for k in targets},
        jnp.tanh if equal else jax.nn.sigmoid,
        optax.sgd(rate, momentum),
    )

    def update(batch: Batch, state: tuple[Array, optax.OptState]) -> tuple[Batch, tuple[Array, optax.OptState]]:
        z, scores = state[0], [batch.component(name) for name in targets]
        surplus = jnp.stack([masked.mean(x.value - h, x.valid) for x, h in zip(scores, targets.values(), strict=True)])
        change, opt_state = optimizer.update(jax.grad(lambda z: squash(z) @ surplus)(z), state[1])
        shown = {f"multiplier/{name}": value for name, value in zip(targets, squash(z), strict=True)}
        return replace(batch, scalars=batch.scalars | shown), (z + change, opt_state)

    control = Transform(update, name="multipliers", init=lambda _: (z := jnp.zeros(len(targets)), optimizer.init(z)))

    @advantage(inner, *each.values(), transforms=(control,))
    def estimate(batch: Batch) -> Array:
        weights = {name: batch.scalars[f"multiplier/{name}"] for name in targets}
        return (len(weights) - sum(weights.values())) * inner(batch) + sum(
            x * each[name](batch) for name, x in weights.items()
        )

    return estimate
