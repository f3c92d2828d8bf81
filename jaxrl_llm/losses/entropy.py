"""Regularisers on H, the entropy of the whole next-token distribution. Each reports its mean as `entropy/exact`."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import masked, readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Reduce, token_mean
from jaxrl_llm.losses.base import Loss, Outputs, Result, term
from jaxrl_llm.losses.divergence import absolute
from jaxrl_llm.parts import Coefficient, Transform, coefficient
from jaxrl_llm.types import Batch, Metrics

_ENTROPY = {"entropy": readouts.entropy}


@recorded
def entropy_bonus(coef: Coefficient = 1e-3, reduce: Reduce = token_mean) -> Loss:
    """A loss that rewards exploration: -coef * reduce(the entropy of each next-token distribution)."""

    @term(reduce, separable=True, readouts=_ENTROPY)
    def loss(outputs: Outputs, batch: Batch) -> Result:
        return -reduce(outputs["entropy"], batch), {"entropy/exact": token_mean(outputs["entropy"], batch)}

    return loss * coefficient(coef)


@recorded
def targeted_entropy(coef: Coefficient = 1e-3, target: float = 0.55) -> Loss:
    """Confucius3-Math's loss: coef * |the batch's mean entropy - target|. It pushes entropy down as well as up."""

    @term(readouts=_ENTROPY)
    def loss(outputs: Outputs, batch: Batch) -> Result:
        entropy = token_mean(outputs["entropy"], batch)
        return absolute(entropy - target), {"entropy/exact": entropy}

    return loss * coefficient(coef, "The entropy's coefficient")


@recorded
def entropy_corridor(coef: Coefficient = 1e-3, low: float = 0.0, high: float = 2.0, turns: int = 1) -> Loss:
    """EPO's smoothing loss: coef * the share of tokens whose entropy lies outside (low, high) times that of earlier
    steps.

    The history is kept for each of `turns` segments, the last of which takes all later ones; a turn with no history
    has no penalty. As in the authors' code this is a step function, so it has no gradient.
    """
    require(
        0 <= low < high and turns >= 1, f"The corridor needs 0 <= low < high and turns >= 1: {low}, {high}, {turns}."
    )
    now, past = ([f"entropy/{kind}_{turn}" for turn in range(turns)] for kind in ("turn", "history"))

    def publish(batch: Batch, history: tuple[Array, Array]) -> tuple[Batch, tuple[Array, Array]]:
        means = masked.divide(*history)
        return replace(batch, scalars=batch.scalars | dict(zip(past, means, strict=True))), history

    def observe(metrics: Metrics, history: tuple[Array, Array]) -> tuple[Array, Array]:
        means = jnp.stack([metrics[name] for name in now])
        return history[0] + means, history[1] + (means > 0)

    memory = Transform(publish, name="entropy_history", init=lambda _: (jnp.zeros(turns),) * 2, observe=observe)

    @term(separable=True, readouts=_ENTROPY, transforms=(memory,))
    def loss(outputs: Outputs, batch: Batch) -> Result:
        entropy, turn = outputs["entropy"], jnp.minimum(batch.need("segments"), turns - 1)
        usual = jnp.stack([batch.scalars[name] for name in past])[turn]
        outside = masked.mean((usual > 0) & ((entropy < low * usual) | (entropy > high * usual)), batch.mask)
        means = {name: masked.mean(entropy, batch.mask & (turn == index)) for index, name in enumerate(now)}
        return outside, means | {"entropy/outside": outside}

    return loss * coefficient(coef, "The corridor's coefficient")
