"""Weights for several objectives that change as a run goes on. Objectives are named components of the reward.

Both are from "Learning to Optimize Multi-Objective Alignment Through Dynamic Reward Weighting".
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from jaxrl_llm import advantages, losses, masked
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Probe, Transform, traits
from jaxrl_llm.transforms.terms import add_reward
from jaxrl_llm.types import Batch

_POINTS = 16


@recorded
def hypervolume_scaled(floors: Mapping[str, float], every: int = 10) -> Transform:
    """Multiplies the reward by 0.5 + 1.5 tanh(the volume that the objectives' latest means added to the Pareto set).

    The volume lies above `floors`. Means are taken from every `every`th step's samples, where the paper has a
    validation set. Of over 16 points that added volume, the oldest is forgotten.
    """
    require(1 <= len(floors) <= 4 and every >= 1, "The hypervolume needs 1 to 4 objectives, and every >= 1.")

    def transform(batch: Batch, state: tuple[Array, Array]) -> tuple[Batch, tuple[Array, Array]]:
        (points, scale), scores = state, [batch.component(name) for name in floors]
        point = jnp.stack(
            [masked.mean(x.value - floor, x.valid) for x, floor in zip(scores, floors.values(), strict=True)]
        )
        joined = jnp.concatenate([points, jnp.maximum(point, 0)[None]])
        gain, is_due = jnp.maximum(volume(joined) - volume(points), 0), (batch.need("step") + 1) % every == 0
        state = (
            jnp.where(is_due & (gain > 1e-7), joined[1:], points),
            jnp.where(is_due, 0.5 + 1.5 * jnp.tanh(gain), scale),
        )
        batch = add_reward(batch, "hypervolume", (scale - 1) * batch.need("reward").value)
        return replace(batch, scalars=batch.scalars | {"weight/hypervolume": scale}), state

    refuses = {traits.SCALE_FREE: "a factor for the whole batch then does nothing. Use the advantage `group_centred`."}
    first = lambda _: (jnp.zeros((_POINTS, len(floors))), jnp.float32(1))  # noqa: E731
    return Transform(transform, name="pareto_set", init=first, traits=(traits.SHAPED,), refuses=refuses)


@recorded
def gradient_weighted(objectives: Sequence[str], learning_rate: float = 1e-6, damping: float = 1e-5) -> Transform:
    """Makes the reward the sum of w_k r_k over its components, with weights that follow each one's influence I on the
    gradient: w = softmax(log w + learning_rate I / damping).

    I_k = <g_k, the sum of all g>, with g_k GRPO's gradient for objective k alone. That takes one more gradient for each
    objective, and holds them all; the paper takes them on a few layers.
    """
    require(len(objectives) >= 2 and damping > 0, "Weighting needs two objectives or more, and a damping above 0.")
    loss = losses.policy_gradient(surrogate=losses.reinforce)

    def transform(batch: Batch, logits: Array, model: Probe) -> tuple[Batch, Array]:
        scores = [batch.component(name) for name in objectives]
        each = jnp.stack([masked.per_token(advantages.standardise(score), batch.mask) for score in scores])
        grads = jax.lax.map(lambda found: model.gradient(replace(batch, advantages=found), loss), each)
        products = jax.tree.map(lambda x: jnp.sum(x * x.sum(axis=0), axis=tuple(range(1, x.ndim))), grads)
        moved = jax.nn.log_softmax(logits + learning_rate / damping * sum(jax.tree.leaves(products)))
        logits = optax.tree.where(jnp.isfinite(moved).all(), moved, logits)
        weights = dict(zip(objectives, jax.nn.softmax(logits), strict=True))
        total = sum(weight * batch.component(name).value for name, weight in weights.items())
        batch = add_reward(batch, "weighting", total - batch.need("reward").value)
        return replace(batch, scalars=batch.scalars | {f"weight/{name}": x for name, x in weights.items()}), logits

    own = dict(name="objective_weights", init=lambda _: jnp.zeros(len(objectives)), uses_model=True)
    return Transform.using(traits=(traits.SHAPED,), group_size=2, **own)(transform)


def volume(points: Float[Array, "N K"]) -> Float[Array, ""]:
    """Of the union of the boxes from 0 to each point, exactly: the points' coordinates cut it into cells."""
    edges = jnp.sort(points, axis=0).T
    corners, sides = (jnp.stack(jnp.meshgrid(*x), axis=-1) for x in (edges, jnp.diff(edges, prepend=0)))
    return jnp.sum(sides.prod(axis=-1) * (corners[..., None, :] <= points).all(axis=-1).any(axis=-1))
