"""Mixes of losses whose weights are learned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm import selections
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.losses.base import Loss, LossFunction, Outputs, Result
from jaxrl_llm.losses.policy import policy_gradient
from jaxrl_llm.losses.surrogates import reinforce
from jaxrl_llm.parts import Part, Probe, Transform
from jaxrl_llm.types import Batch, Metrics

_NAME = "imitation_weight"


class _State(NamedTuple):
    weight: Array
    target: Array
    """The entropy of the first step; negative before it."""


@recorded
def meta_balanced(
    exploration: LossFunction,
    imitation: LossFunction,
    learning_rate: float,
    start: float = 0.8,
    meta_rate: float = 1e-4,
    entropy_rate: float = 5e-4,
    every: int = 20,
) -> Loss:
    """AMFT: (1 - mu) exploration + mu imitation, with mu kept in [0.05, 0.95] and logged as `imitation_weight`.

    After each step mu gains entropy_rate (the first step's entropy - this one's). In each `every`th step it also gains
    -meta_rate learning_rate <grad U, grad imitation - grad exploration>, which takes two more gradients. U is the
    expected reward on the last quarter of that step's prompts, and the other gradients are from the rest; the paper
    has a separate validation set. The formula is from a third party's code, and unconfirmed.
    """
    require(0.05 <= start <= 0.95 and every >= 1, f"AMFT needs start in [0.05, 0.95] and every >= 1: {start}, {every}.")
    explore, imitate = Loss.of(exploration, "loss"), Loss.of(imitation, "loss")
    utility = policy_gradient(surrogate=reinforce).over(selections.from_policy) * -1.0

    def meta_gradient(batch: Batch, model: Probe) -> Array:
        groups = len(batch.mask)
        held_out = jnp.broadcast_to(jnp.arange(groups)[:, None] >= groups - max(groups // 4, 1), batch.length.shape)

        def gradient(validates: Array) -> optax.Params:  # One loss for both, so that the model is compiled once.
            loss = utility * _constant(validates) + (imitate - explore) * _constant(~validates)
            return model.gradient(batch.only(held_out == validates), loss)

        both = jax.lax.map(gradient, jnp.array([True, False]))
        return -learning_rate * optax.tree.sum(jax.tree.map(lambda x: jnp.sum(x[0] * x[1]), both))

    def update(batch: Batch, state: _State, model: Probe) -> tuple[Batch, _State]:
        is_due = (batch.need("step") + 1) % every == 0
        slope = jax.lax.cond(is_due, lambda: meta_gradient(batch, model), lambda: jnp.float32(0))
        weight = _within_bounds(state.weight + meta_rate * slope)
        return replace(batch, scalars=batch.scalars | {_NAME: weight}), state._replace(weight=weight)

    def observe(metrics: Metrics, state: _State) -> _State:
        target = jnp.where(state.target < 0, metrics["entropy"], state.target)
        return _State(_within_bounds(state.weight + entropy_rate * (target - metrics["entropy"])), target)

    first = _State(start, -1.0)  # type: ignore[arg-type]
    control = Transform.using(
        explore, imitate, name=_NAME, init=lambda _: jax.tree.map(jnp.float32, first), observe=observe, uses_model=True
    )(update)
    weight = Part(lambda batch: batch.scalars[_NAME], separable=True, transforms=(control,))
    return explore * replace(weight, function=lambda batch: 1 - weight(batch)) + imitate * weight


@recorded
def by_progress(
    terms: Mapping[str, LossFunction], window: int = 10, temperature: float = 5.0, eps: float = 1e-3
) -> Loss:
    """RECAP: the sum of w_k L_k, with w = softmax((m'_k + d_k) / m_k / temperature), logged as `weight/NAME`.

    m and d are a term's mean and deviation over the last `window` steps, and m' its mean over the window before, so
    one that still falls, or is unstable, weighs more. Means count as |m| + eps. Until there are two windows, w is even.
    """
    require(
        len(terms) >= 2 and window >= 2 and temperature > 0, "RECAP needs two terms, window >= 2 and temperature > 0."
    )
    parts = {name: Loss.of(term, "loss") for name, term in terms.items()}

    def publish(batch: Batch, history: Array) -> tuple[Batch, Array]:
        before, recent = (jnp.abs(half.mean(axis=0)) + eps for half in (history[:window], history[window:]))
        scores = (before + history[window:].std(axis=0)) / recent / temperature
        weights = jax.nn.softmax(scores * (batch.need("step") >= 2 * window))
        return replace(
            batch, scalars=batch.scalars | {f"weight/{k}": w for k, w in zip(parts, weights, strict=True)}
        ), history

    def observe(metrics: Metrics, history: Array) -> Array:
        return jnp.concatenate([history[1:], jnp.stack([metrics[f"loss/{name}"] for name in parts])[None]])

    control = Transform(
        publish, name="loss_history", init=lambda _: jnp.zeros((2 * window, len(parts))), observe=observe
    )

    def weighted(name: str) -> Loss:
        def logged(outputs: Outputs, batch: Batch) -> Result:
            value, metrics = parts[name](outputs, batch)
            return value, metrics | {f"loss/{name}": value}

        return replace(parts[name], function=logged) * Part(
            lambda batch: batch.scalars[f"weight/{name}"], separable=True, transforms=(control,)
        )

    first, *others = map(weighted, parts)
    return sum(others, first)


def _constant(value: Array) -> Part:
    return Part(lambda batch: value, separable=True)


def _within_bounds(weight: Array) -> Array:
    return jnp.clip(weight, 0.05, 0.95)
