"""What a compiled phase does in the largest step, read from its program: every copy counts."""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.plan import hlo, trips
from jaxrl_llm.plan.programs import Program
from jaxrl_llm.plan.slices import Slice
from jaxrl_llm.plan.workload import Workload


class Reading(NamedTuple):
    """Of one chip."""

    collective_bytes: float
    seconds: float | None = None
    """The sum of each kernel's roofline. None for a TPU, whose kernels do not show what they read and multiply."""
    flops: float | None = None
    expert_flops: float | None = None
    host_loops: int = 0
    """Loops and branches inside one token. On a GPU the host drives each; a TPU drives its own."""
    gathered_weight_bytes: float = 0.0
    """Sent inside one token, in the form of the decoding step that sends most."""


def sampler(workload: Workload, target: Slice, program: Program) -> Reading:
    turns = trips.of_sampler(workload)
    if workload.step.algorithm.plays_on_host:  # The host calls these loops itself, and has only the widest form.
        strides = turns.pop("strides")
        tokens = sum(count for name, count in turns.items() if name.startswith("tokens_"))
        turns = {"prefill": strides * turns["prefill"], "pages": turns["pages"], "tokens_0": strides * tokens}
    backend = workload.sampler.policy.backend
    rows = max(workload.sizes.slots, backend.prefill_rows * backend.prefill)
    kernels = _kernels(program, turns, rows * _experts_chosen(workload))
    in_token = [x for x in kernels if any(loop.startswith("tokens_") for loop in x.loops)]
    driven = [x for x in in_token if x.instruction.opcode in ("while", "conditional")]
    gathered = collections.defaultdict[tuple[str, ...], float](float)
    for x in in_token:
        gathered[x.loops] += x.sends_weights * x.collective_bytes
    return _reading(kernels, target)._replace(
        host_loops=len(driven) * target.is_gpu,
        gathered_weight_bytes=max(gathered.values(), default=0.0),
    )


def update(workload: Workload, target: Slice, program: Program) -> Reading:
    kernels = _kernels(program, trips.of_update(workload), workload.row_length * _experts_chosen(workload))
    return _reading(kernels, target)


def _kernels(program: Program, turns: Mapping[str, float], expert_rows: float) -> list[hlo.Kernel]:
    return [x for compiled in program.compiled for x in hlo.Module(str(compiled.as_text())).kernels(turns, expert_rows)]


def _reading(kernels: list[hlo.Kernel], target: Slice) -> Reading:
    sent, chip = sum(x.times * x.collective_bytes for x in kernels), target.chip
    if not target.is_gpu:
        return Reading(sent)
    seconds = sum(x.times * max(x.memory_bytes / chip.memory_rate, x.flops / chip.flops) for x in kernels)
    return Reading(
        sent,
        seconds + sent / chip.link_rate,
        sum(x.times * x.flops for x in kernels),
        sum(x.times * x.flops for x in kernels if "experts" in x.instruction.scopes),
    )


def _experts_chosen(workload: Workload) -> float:
    """By each token. With even routing, a device's experts get so many rows for each token of its own."""
    network = workload.step.policy.network
    mixtures = [kind.mixture for kind in network.config.layers if kind.mixture] if isinstance(network, Decoder) else []
    return max((x.chosen for x in mixtures), default=math.inf)
