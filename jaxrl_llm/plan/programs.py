"""The training loop's programs, compiled with abstract weights."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.core.state import own_weights
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel.capacity import bytes_per_device
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.rollout.cache import Sequences
from jaxrl_llm.rollout.slots import Draws, SlotInputs, Slots
from jaxrl_llm.runtime.collectors import Jitted

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Program(NamedTuple):
    """One phase of a step."""

    working_bytes: int
    """On one chip, besides the state."""
    code_bytes: int
    compiled: tuple[jax.stages.Compiled, ...]
    """Empty if the compiler gave up for lack of memory."""


def trace_sampler(workload: Workload) -> list[jax.stages.Traced]:
    """The jitted sampler; or for episodes on the host, their prefill and their decoding."""
    if isinstance(workload.collector, Jitted):
        return [workload.collector.trace(workload.sampler_weights, workload.batch)]
    sizes, prompts = workload.sizes, workload.batch
    slots = Slots(workload.sampling_policy, workload.sampler.sampling)

    def zeros(*shape: int) -> Any:
        return np.zeros(shape, np.int32)

    groups = sizes.shards, sizes.groups
    contexts = Sequences(zeros(*groups, -(-workload.prompt_tokens // sizes.page)), zeros(*groups))
    start = Slots.start.trace(slots, workload.sampler_params, prompts, contexts, sizes)
    weights, cache, _ = start.out_info
    weights = jax.tree.map(_placed, weights, slots.policy.shardings(weights))
    cache = jax.tree.map(lambda x: _placed(x, slots.policy.layout.sharding(x.shape, ("rows", "heads"))), cache)
    each = zeros(sizes.shards * sizes.slots)
    seats = SlotInputs(each, each, each, each, each, each > 0, zeros(len(each), -(-workload.new_tokens // sizes.page)))
    draws = Draws(jax.eval_shape(jax.random.key, 0), zeros(), zeros() > 0)
    return [
        start,
        Slots.sample.trace(slots, weights, cache, contexts, seats, draws, sizes, sizes.widths[0].reach, 0),
    ]


def trace_update(workload: Workload) -> jax.stages.Traced:
    runtime = workload.step.runtime
    scored = runtime.abstract_scored(own_weights(workload.state), workload.batch)
    return runtime.updater(donate=True).trace(workload.state, scored)


def compile_phases(workload: Workload, sampler: bool, update: bool) -> tuple[Program | None, Program | None]:
    """The programs that are asked for. Most of the compiler's passes use one core, so they compile side by side.

    Several hosts tune a GPU's kernels together, and must do so in one order.
    """
    with ThreadPoolExecutor(2 if jax.process_count() == 1 else 1) as threads:

        def start(traced: jax.stages.Traced, state: Any) -> Future[Program]:
            return threads.submit(_compile, traced.lower(), bytes_per_device(state))

        traces = trace_sampler(workload) if sampler else []
        sampling = [start(x, None if number else workload.sampler_params) for number, x in enumerate(traces)]
        updating = start(trace_update(workload), workload.local_state) if update else None
    return _in_turn([x.result() for x in sampling]) if sampling else None, updating.result() if updating else None


def _in_turn(found: list[Program]) -> Program:
    """The phase that runs these programs one after another."""
    compiled = tuple(x for program in found for x in program.compiled) if all(x.compiled for x in found) else ()
    return Program(max(x.working_bytes for x in found), sum(x.code_bytes for x in found), compiled)


def _placed(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _compile(lowered: jax.stages.Lowered, state_bytes: int) -> Program:
    """`state_bytes` is the part of the state that it reads."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # Of the TPU compiler's messages one gives the temporaries alone, and the other the total.
        used = re.search(r"(temporaries \(|Used )([\d.]+)([BKMGT])(\) exceeds available HBM| of \S+ hbm)", str(error))
        if not used:
            raise UserError(f"The compiler ran out of the device's memory: {str(error)[:500]}") from error
        size = int(float(used[2]) * _UNITS[used[3]])
        return Program(max(size - state_bytes, 0) if used[1] == "Used " else size, 0, ())
    memory = compiled.memory_analysis()
    assert memory is not None
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    working = max(memory.argument_size_in_bytes - state_bytes, 0) + outputs + memory.temp_size_in_bytes
    return Program(working, memory.generated_code_size_in_bytes, (compiled,))
