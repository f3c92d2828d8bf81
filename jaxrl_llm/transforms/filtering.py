"""Transforms that decide which responses are trained on."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import selections
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.parts import Part, Transform, traits
from jaxrl_llm.responses import stored_rollout
from jaxrl_llm.types import Batch, Origin, Prompts

_Buffer = tuple[Prompts, Array]


@recorded
def keep(selection: Callable[[Batch], Array]) -> Transform:
    """Keeps the responses that a selection marks. All others are left out of the baselines that follow, and out of the
    loss.
    """
    return Transform.using(Part.of(selection, "selection"))(lambda batch: batch.only(selection(batch)))


@recorded
def failures_demonstrated(size: int = 128) -> Transform:
    """ReLIFT's buffer: stores each prompt that no sample got right, if the data has a demonstration for it.

    Once it holds `size`, the newest `size` join that step's batch as groups of their own. No other demonstration
    carries loss. A backlog of more than `size` and one step's prompts is dropped. Logs `buffer/size`.
    """
    require(size >= 1, f"The buffer must hold at least 1 prompt, not {size}.")

    def init(prompts: Prompts | None) -> _Buffer:
        if prompts is None:
            raise UserError("This algorithm keeps a buffer of prompts. Call `step.init(params, key, prompts)`.")
        return jax.tree.map(lambda x: jnp.zeros((size + len(x), *x.shape[1:]), x.dtype), prompts), jnp.int32(0)

    def update(batch: Batch, buffer: _Buffer) -> tuple[Batch, _Buffer]:
        (held, count), own = buffer, batch.only(selections.from_policy(batch))
        has_demonstration = jnp.any(selections.from_data(batch) & (batch.length > 0), axis=1)
        failed = selections.wrong(own).any(axis=1) & ~selections.right(own).any(axis=1) & has_demonstration
        room = len(held.length)
        place = jnp.where(failed, count + jnp.cumsum(failed) - 1, room)
        held = jax.tree.map(lambda rows, new: rows.at[place].set(new, mode="drop"), held, batch.prompts)
        count = jnp.minimum(count + failed.sum(), room)
        is_due = count >= size
        count -= size * is_due
        released = _demonstrations(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, count, size), held), own)
        released = released.only(jnp.broadcast_to(is_due, released.length.shape))
        joined = own.map_groups(lambda *sides: jnp.concatenate(sides), released)
        return replace(joined, scalars=batch.scalars | {"buffer/size": count}), (held, count)

    refuses = {traits.MINIBATCHES: "the buffer's groups would not be shared out among them. Use 1."}
    uses = selections.from_policy, selections.from_data
    return Transform.using(*uses, name="failures", init=init, refuses=refuses)(update)


def _demonstrations(prompts: Prompts, like: Batch) -> Batch:
    """Unscored groups in the shape of those of `like`, each holding its prompt's demonstration and nothing else."""
    shown = stored_rollout(prompts, only_demonstration=True)
    empty = like.map_groups(lambda x: jnp.zeros((len(prompts.length), *x.shape[1:]), x.dtype))
    width = shown.tokens.shape[-1]
    return replace(
        empty,
        prompts=prompts,
        tokens=empty.tokens.at[:, :1, :width].set(shown.tokens),
        length=empty.length.at[:, :1].set(shown.length),
        mask=empty.mask.at[:, :1, :width].set(shown.written),
        origin=jnp.full_like(empty.length, Origin.DATA.value),
        finished=jnp.ones_like(empty.length, bool),
    )
