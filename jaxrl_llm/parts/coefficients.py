"""Coefficients that are constant, follow a schedule, or adapt to the metrics."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.calls import recorded
from jaxrl_llm.constants import lifted
from jaxrl_llm.errors import require
from jaxrl_llm.parts.base import Part, Transform
from jaxrl_llm.types import Batch, Metrics

Coefficient: TypeAlias = float | Callable[[Array], Array] | Part
"""A number, a function of the step such as an optax schedule, or a `Part` that is a function of the batch."""


@recorded
def coefficient(value: Coefficient, name: str = "") -> Part:
    """Turns a number, a schedule or a controlled coefficient into a function of the batch. With a `name`, a negative
    number is refused under that name.
    """
    if isinstance(value, Part):
        return Part.of(value, "coefficient")
    if callable(value):
        return Part(lambda batch: value(batch.need("step")), separable=True)
    require(isinstance(value, int | float), f"{name or 'A coefficient'} must be a number, but it is {value!r}.")
    require(value >= 0 or not name, f"{name} must be 0 or more, but it is {value}.")
    return Part(lambda batch: lifted(value), separable=True)


@recorded
def controlled(name: str, start: float, rule: Callable[[Metrics, Array], Array]) -> Part:
    """A coefficient that becomes `rule(metrics, value)` after each step. It is checkpointed, and logged as `name`."""

    def publish(batch: Batch, value: Array) -> tuple[Batch, Array]:
        return replace(batch, scalars=batch.scalars | {name: value}), value

    control = Transform(publish, name=name, init=lambda prompts: jnp.float32(start), observe=rule)
    return Part(lambda batch: batch.scalars[name], separable=True, transforms=(control,), role="coefficient")


@recorded
def adaptive_kl(start: float = 0.05, target: float = 6.0, rate: float = 0.1) -> Part:
    """A KL coefficient that adapts: each step multiplies it by 1 + rate * clip(KL / target - 1, -0.2, 0.2), with KL in
    nats a response.

    Ziegler et al. 2019, "Fine-Tuning Language Models from Human Preferences". TRL's and verl's `horizon` corresponds
    to rate = responses a step / horizon.
    """
    require(
        start > 0 and target > 0 and 0 <= rate < 5, "adaptive_kl needs start and target above 0, and rate in [0, 5)."
    )

    def rule(metrics: Metrics, value: Array) -> Array:
        return value * (1 + rate * jnp.clip(metrics["kl/response"] / target - 1, -0.2, 0.2))

    return replace(controlled("kl/coefficient", start, rule), uses_reference=True)
