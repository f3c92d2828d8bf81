"""Terms for a response's length. Those that set a value for right and wrong responses replace the outcome's share."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import masked
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Coefficient, Transform, coefficient, traits
from jaxrl_llm.transforms.terms import add_reward, replace_outcome
from jaxrl_llm.types import Batch

_SHAPES = (traits.SHAPED,)
_NEEDS_LIMIT = {traits.SAMPLES: "only those have a token limit to measure a length by."}
_GRID = 16


@recorded
def overlong_penalty(share: float = 0.2, factor: float = 1.0) -> Transform:
    """DAPO's length penalty, which rises linearly from 0 to `factor` over the last `share` of `max_new_tokens`."""
    require(0 < share <= 1, f"The overlong share must be above 0 and at most 1, but it is {share}.")

    @Transform.using(traits=_SHAPES, requires=_NEEDS_LIMIT)
    def transform(batch: Batch) -> Batch:
        return add_reward(batch, "overlong", -factor * jnp.clip((_used(batch) - 1) / share + 1, 0, 1))

    return transform


@recorded
def relative_length(coef: Coefficient = 1.0) -> Transform:
    """Kimi k1.5's length reward: coef * u, where u runs from 0.5 for a group's shortest response to -0.5 for its
    longest. A wrong one gets min(u, 0).
    """
    scale = coefficient(coef, "The length reward's coefficient")

    @Transform.using(scale, traits=_SHAPES, group_size=2)
    def transform(batch: Batch) -> Batch:
        lengths, scored = batch.mask.sum(axis=-1), batch.verdict.valid
        above = lengths - jnp.min(lengths, axis=1, where=scored, initial=batch.mask.shape[-1], keepdims=True)
        span = jnp.max(above, axis=1, where=scored, initial=0, keepdims=True)
        bonus = jnp.where(span > 0, 0.5 - masked.divide(above, span), 0.0)
        return add_reward(batch, "brevity", scale(batch) * jnp.where(batch.verdict.value > 0, bonus, bonus.clip(max=0)))

    return transform


@recorded
def cosine_length(
    right: Sequence[float] = (1.0, 0.5), wrong: Sequence[float] = (-1.0, -0.5), overflow: float | None = None
) -> Transform:
    """A length-dependent reward: half a cosine from the first value at length 0 to the second at the limit, and
    `overflow` if the response was cut off.

    "Demystifying Long Chain-of-Thought Reasoning in LLMs", with TRL's defaults.
    """
    require(len(right) == len(wrong) == 2, "`right` and `wrong` each need two values: at length 0, and at the limit.")

    @Transform.using(traits=_SHAPES, requires=_NEEDS_LIMIT)
    def transform(batch: Batch) -> Batch:
        start, end = (jnp.where(batch.verdict.value > 0, *pair) for pair in zip(right, wrong, strict=True))
        found = end + (start - end) * (1 + jnp.cos(jnp.pi * jnp.minimum(_used(batch), 1))) / 2
        return replace_outcome(
            batch, "cosine", found if overflow is None else jnp.where(batch.need("finished"), found, overflow)
        )

    return transform


@recorded
def step_length(
    share: float = 0.25, bonus: float = 0.5, wrong: float = -0.5, adapt_every: int = 0, unless: str = ""
) -> Transform:
    """LASER: 1 if right and else `wrong`, + `bonus` for a right response within a target, a `share` of the limit.

    With `adapt_every` (LASER-D), hard, medium and easy groups each have a target. It becomes the least multiple of
    1/16, from `share` up, within which a group would expect one right response. With `unless` (LASER-DE), a wrong
    response beyond its target gets the bonus too, unless that component of the reward flags it.
    """
    require(
        0 < share <= 1 and adapt_every >= 0,
        f"LASER needs a share in (0, 1] and adapt_every >= 0: {share}, {adapt_every}.",
    )
    grid = jnp.maximum(jnp.arange(1, _GRID + 1) / _GRID, share)

    def transform(batch: Batch, targets: Array) -> tuple[Batch, Array]:
        verdict, used, size = batch.verdict, _used(batch), batch.mask.shape[1]
        right, count = verdict.value.sum(axis=1), verdict.valid.sum(axis=1)
        band = (3 * right >= count) * 1 + (3 * right >= 2 * count)
        fits = used <= targets[band, None]
        explores = ~fits & (batch.component(unless).value < 1) if unless else False
        shaped = replace_outcome(
            batch, "laser", jnp.where(verdict.value > 0, 1 + bonus * fits, wrong + bonus * explores)
        )
        if not adapt_every:
            return shaped, targets
        members = verdict.valid & (band == jnp.arange(3)[:, None])[..., None]
        covered = (members[..., None] & (used[..., None] <= grid)).sum(axis=(1, 2))
        expects = covered * jnp.array([1, size // 3, 2 * size // 3])[:, None] >= members.sum(axis=(1, 2))[:, None]
        found = jnp.where(
            expects.any(axis=1), grid[expects.argmax(axis=1)], jnp.max(used, where=verdict.valid, initial=share)
        )
        return shaped, jnp.where(
            members.any(axis=(1, 2)) & ((batch.need("step") + 1) % adapt_every == 0), found, targets
        )

    own = dict(name="length_targets", init=lambda _: jnp.full(3, share, jnp.float32))
    return Transform.using(traits=_SHAPES, requires=_NEEDS_LIMIT, **own)(transform)


@recorded
def thinking_modes(stage: int = 1, thinks: str = "thinks", degenerate: str = "degenerate") -> Transform:
    """AutoThink: 1 or 0 for a right or wrong response that thinks, and 2 or -1 for one that does not.

    Stage 1 takes off clip(2 z - 1, 0, 1), with z the batch's share of its mode. Stage 3 adds exp(-0.05 u) - 1 if it is
    right and the opposite if not, with u its length's z-score among its group's like. A degenerate response below 0
    gets -2. `thinks` and `degenerate` name components of the reward.
    """
    require(stage in (1, 2, 3), f"AutoThink has the stages 1, 2 and 3, not {stage}.")

    @Transform.using(traits=_SHAPES)
    def transform(batch: Batch) -> Batch:
        right, scored, mode = batch.verdict.value > 0, batch.verdict.valid, batch.component(thinks).value >= 1
        base = jnp.where(mode, 1.0 * right, 3.0 * right - 1)
        is_broken = (base < 0) & (batch.component(degenerate).value >= 1)
        found, thinking = jnp.where(is_broken, -2.0, base), masked.mean(mode, scored)
        if stage == 1:
            found -= jnp.clip(2 * jnp.where(mode, thinking, 1 - thinking) - 1, 0, 1) * ~is_broken
        if stage == 3:
            lengths = batch.mask.sum(axis=-1) * 1.0
            up, down = (
                jnp.expm1(-0.05 * masked.standardise(lengths, scored & side, axis=1)) for side in (right, ~right)
            )
            found += up - down
        return replace_outcome(batch, "autothink", found)

    return transform


def _used(batch: Batch) -> Array:
    return batch.mask.sum(axis=-1) / batch.need("max_new_tokens")
