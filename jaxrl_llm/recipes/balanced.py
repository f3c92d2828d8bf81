"""Methods for several objectives or constraints, which are named components of the reward.

Their configs have the reward `math + length`. Where a paper has a critic for each objective, these compare in groups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import advantages, losses, masked, readouts, selections, transforms
from jaxrl_llm.data import variations
from jaxrl_llm.errors import require, unknown
from jaxrl_llm.parts import Part, Transform, traits
from jaxrl_llm.recipes.composition import compose
from jaxrl_llm.responses import demonstration, sampled
from jaxrl_llm.selections import from_data, from_policy
from jaxrl_llm.train import Algorithm
from jaxrl_llm.types import Batch, Score

_OBJECTIVES = ("math", "length")


def constrained_rlhf(
    targets: Mapping[str, float] | None = None, rate: float = 0.01, equal: bool = False, **changes: Any
) -> Algorithm:
    """From "Confronting Reward Model Overoptimization with Constrained RLHF".

    Lagrange multipliers hold each component at its target; by default `length` at -0.5 or above. See
    `advantages.lagrangian`. The free objective is the whole reward; the paper's is the KL penalty alone.
    """
    return compose(changes, advantage=advantages.lagrangian(targets or {"length": -0.5}, rate=rate, equal=equal))


def pama(objectives: Sequence[str] = _OBJECTIVES, **changes: Any) -> Algorithm:
    """PAMA: "Pareto Multi-Objective Alignment for Language Models". A = max(0, the least A_k). Unconfirmed."""
    return compose(changes, advantage=advantages.pareto(objectives), reduce=losses.token_mean)


def hypervolume(floors: Mapping[str, float] | None = None, every: int = 10, **changes: Any) -> Algorithm:
    """From "Learning to Optimize Multi-Objective Alignment Through Dynamic Reward Weighting".

    The reward is scaled by how far the objectives last pushed the Pareto front: see `transforms.hypervolume_scaled`.
    A = R - mean R, since dividing by the deviation would undo that.
    """
    scaled = transforms.hypervolume_scaled(floors or {"math": 0.0, "length": -1.0}, every)
    return compose(changes, transforms=[scaled], advantage=advantages.group_centred())


def gradient_weighting(
    objectives: Sequence[str] = _OBJECTIVES, learning_rate: float = 1e-6, damping: float = 1e-5, **changes: Any
) -> Algorithm:
    """From "Learning to Optimize Multi-Objective Alignment Through Dynamic Reward Weighting": an objective gains weight
    as its gradient agrees with the sum of them all.
    """
    return compose(changes, transforms=[transforms.gradient_weighted(objectives, learning_rate, damping)])


def recap(
    objectives: Sequence[str] = _OBJECTIVES, window: int = 10, temperature: float = 5.0, **changes: Any
) -> Algorithm:
    """RECAP: "Beyond Reasoning Gains: Mitigating General Capabilities Forgetting in Large Reasoning Models".

    One GRPO loss for each objective and SFT on the rows that have a demonstration, weighted by `losses.by_progress`.
    Replay general data by a mixture in `data.path`. Unconfirmed: the weights' formula and constants.
    """
    grpo = losses.policy_gradient(reduce=losses.sequence_mean).over(from_policy)
    terms = {name: grpo.with_advantage(name, advantages.of_component(name).over(from_policy)) for name in objectives}
    loss = losses.by_progress(terms | {"replay": losses.likelihood().over(from_data)}, window, temperature)
    return compose(changes, responses=sampled() + demonstration(), loss=loss)


def dpa(low: float = -45.0, high: float = 0.0, **changes: Any) -> Algorithm:
    """DPA: "Arithmetic Control of LLMs for Diverse User Preferences".

    Each prompt names a direction (cos a, sin a), and the policy imitates its best sample by that direction's product
    with the rewards. Write that as `r1 * column("helpfulness") + r2 * column("verbosity")`. The direction ends the
    prompt; the paper has it in the system message.
    """
    kept = [transforms.keep(selections.best)]
    return compose(
        changes, examples=variations.in_directions(low=low, high=high), transforms=kept, loss=losses.likelihood()
    )


def cgpo(
    form: str = "gradient",
    judges: Sequence[str] = ("finished",),
    kl_limit: float = 10.0,
    imitation: float = 1.0,
    **changes: Any,
) -> Algorithm:
    """CGPO: "The Perfect Blend: Redefining RLHF with Mixture of Judges".

    c = sigmoid(R - a baseline's), D = log(p / p_ref), and a response is ok if all components `judges` are at least 1.
    "gradient" is REINFORCE on ok c max(0, 1 - D / kl_limit), minus its batch mean. "ranking" imitates the best ok
    response with D <= kl_limit, weighted by c. "dpo" prefers the best ok response to the worst violating one, or else
    the worst, and adds `imitation` times its likelihood. The baseline is the greedy response, where the paper has the
    data's. Unconfirmed: both constants.
    """
    require(kl_limit > 0, f"kl_limit must be above 0, but it is {kl_limit}.")
    ok, own = selections.passing(*judges), dict(surrogate=losses.reinforce, reduce=losses.sequence_sum)
    near = Part.using(ok, reads={"logprobs": readouts.logprobs}, uses_reference=True)

    def room(batch: Batch) -> Array:
        return 1 - masked.total(batch.need("old_logprobs") - batch.need("ref_logprobs"), batch.mask, axis=-1) / kl_limit

    if form == "gradient":
        advantage = near(
            lambda x: masked.centre(ok(x) * _calibrated(x) * jnp.maximum(room(x), 0), x.need("reward").valid)
        )
        return compose(changes, responses=sampled(greedy=True), advantage=advantage, **own)
    if form == "ranking":
        best = selections.best.over(near(lambda batch: ok(batch) & (room(batch) >= 0)))
        return compose(changes, responses=sampled(greedy=True), advantage=Part(_calibrated), filters=[best], **own)
    if form != "dpo":
        raise unknown("form", form, ("gradient", "ranking", "dpo"))
    loss = losses.dpo() + imitation * losses.likelihood(losses.sequence_mean).over(selections.best)
    return compose(
        changes, transforms=[Transform.using(ok, traits=(traits.SHAPED,))(lambda x: _paired(x, ok(x)))], loss=loss
    )


def _calibrated(batch: Batch) -> Array:
    reward, baseline = batch.need("reward"), batch.greedy_reward
    return jax.nn.sigmoid(reward.value - baseline.value) * (reward.valid & baseline.valid)


def _paired(batch: Batch, ok: Array) -> Batch:
    chosen, violating = selections.best(batch.only(ok)), batch.need("reward").valid & ~ok
    rejected = selections.worst(batch.only(jnp.where(violating.any(axis=1, keepdims=True), violating, ~chosen)))
    kept = (chosen | rejected) & chosen.any(axis=1, keepdims=True)
    return replace(batch, reward=Score.of(chosen, batch.need("reward").valid)).only(kept)
