"""Parts that read what a strategy leaves in the batch: roles and notes."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import masked, readouts
from jaxrl_llm.advantages.base import advantage
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import unknown
from jaxrl_llm.parts import Part, Transform, traits
from jaxrl_llm.selections import guided
from jaxrl_llm.types import Advantage, Batch

_NEEDS_ROLES = {traits.ROLES: "one of its parts tells roles apart. Give it a `strategy` that has them."}


@recorded
def in_role(*names: str) -> Part:
    """A selection: the episodes of these roles."""

    @Part.using(role="selection", separable=True, requires=_NEEDS_ROLES)
    def selection(batch: Batch) -> Array:
        for name in {*names} - batch.roles.keys():
            raise unknown("role", name, batch.roles)
        return jnp.stack([batch.roles[name] for name in names]).any(axis=0)

    return selection


@recorded
def by_role(usual: Advantage, **own: Advantage) -> Part:
    """Each role's advantage, taken as if the batch held that role alone: its `own` by name, or else the `usual`."""

    @advantage(usual, *own.values(), requires=_NEEDS_ROLES)
    def estimate(batch: Batch) -> Array:
        views = {name: batch.only(in_role(name)(batch)) for name in {**batch.roles, **own}}
        found = {name: own.get(name, usual)(view) for name, view in views.items()}
        if all(x.ndim == 2 for x in found.values()):
            return sum(jnp.where(batch.roles[name], x, 0.0) for name, x in found.items())  # type: ignore[return-value]
        return sum(masked.per_token(x, views[name].mask) for name, x in found.items())  # type: ignore[return-value]

    return estimate


@recorded
def noted(name: str, minus: str = "") -> Part:
    """An advantage: the note `name` on each token, less the note `minus`."""

    @advantage(traits=(traits.TOKEN_ADVANTAGES,))
    def estimate(batch: Batch) -> Array:
        return batch.note(name) - (batch.note(minus) if minus else 0.0)

    return estimate


@Transform.using()
def without_given(batch: Batch) -> Batch:
    """Tokens with the note `"given"` carry no loss."""
    return replace(batch, mask=batch.mask & (batch.note("given") == 0))


@Transform.using(reads={"logprobs": readouts.logprobs})
def with_edits_rescored(batch: Batch) -> Batch:
    """Tokens with the note `"edited"` were sampled in another context, so the trainer's log-probabilities stand in."""
    known = jnp.where(batch.note("edited") > 0, batch.need("old_logprobs"), batch.need("sampler_logprobs"))
    return replace(batch, sampler_logprobs=known)


@Transform.using(reads={"logprobs": readouts.logprobs})
def as_if_unguided(batch: Batch) -> Batch:
    """Guided responses count as drawn under the plain prompt, so their ratios start at 1. It costs a forward pass."""
    known = jnp.where(guided(batch)[..., None], batch.need("old_logprobs"), batch.need("sampler_logprobs"))
    return replace(batch, sampler_logprobs=known)
