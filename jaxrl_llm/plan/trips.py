"""How many turns the programs' loops take in the largest step, found by running the real scheduler and the packer."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.core.packing import pack
from jaxrl_llm.kernels.masks import can_see, needed_blocks
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.rollout.cache import PAGES_MOVED_TOGETHER
from jaxrl_llm.rollout.scheduler import Progress, Schedule, reschedule
from jaxrl_llm.types import Batch, Prompts


def of_sampler(workload: Workload) -> dict[str, float]:
    """By scope, each loop's mean number of turns. One shard stands for all."""
    sizes, backend = workload.sizes._replace(shards=1), workload.sampler.policy.backend
    together = backend.prefill_rows
    schedule, turn = Schedule.empty(sizes), jax.jit(functools.partial(reschedule, sizes))
    length = np.zeros((1, sizes.groups, sizes.members), np.int32)
    prompt_length = np.full((1, sizes.groups), workload.prompt_tokens - 1, np.int32)
    limit, totals = np.full_like(length, workload.new_tokens), collections.Counter[str]()
    while (length < limit).any():
        schedule, changes = jax.device_get(turn(schedule, Progress(prompt_length, length, limit)))  # type: ignore[arg-type]
        sequence, block = np.nonzero(changes.unfilled[0, :, :: backend.prefill // sizes.page])
        for first in range(0, len(block), together):
            has_prompt = sequence[first : first + together].max() >= sizes.groups
            totals["prefill"] += 1
            totals["pages"] += block[first : first + together].max() + 1
            totals["pages"] += has_prompt * -(-workload.prompt_tokens // backend.prefill)
        totals["moves"] += -(-changes.moved.sum() // PAGES_MOVED_TOGETHER)
        steps = min(sizes.stride, (limit - length)[schedule.running].min())
        totals[f"tokens_{schedule.width}"] += steps
        totals["strides"] += 1
        length = length + steps * schedule.running
    names = "prefill", "moves", *(f"tokens_{number}" for number in range(len(sizes.widths)))
    # Where responses are prefilled too, a layer has one loop over its prompt's pages and one over its own.
    pages = totals["pages"] / max(totals["prefill"], 1) / (1 + sizes.can_run_out)
    means = {name: float(totals[name] / totals["strides"]) for name in names}
    return means | {"strides": totals["strides"], "pages": float(pages)}


def of_update(workload: Workload) -> dict[str, float]:
    """The same for the update, from its first microbatch."""
    policy, length = workload.step.policy, workload.row_length
    shape = workload.prompts // workload.step.algorithm.minibatches, workload.step.sampling.group_size
    width = min(policy.backend.attention, length)

    @jax.jit
    def count() -> dict[str, jax.Array]:
        full = jnp.full(shape[0], workload.prompt_tokens)
        prompts = Prompts(jnp.zeros((shape[0], workload.prompt_tokens), jnp.int32), full, full)
        tokens = jnp.zeros((*shape, workload.new_tokens), jnp.int32)
        batch = Batch(prompts, tokens, tokens[..., 0], tokens == 0)
        packing = pack(batch, jnp.ones(shape, bool), length)
        row = packing.rows(batch, jnp.int32(0), 1, length)
        return {
            "microbatches": packing.microbatches(policy.layout.count("rows"), length),
            "readouts": -(-row.wanted.sum() // policy.backend.readout),
            "attention": needed_blocks(row.ids, width, can_see).sum(),
        }

    return {name: float(x) for name, x in count().items()} | {"updates": workload.updates}
