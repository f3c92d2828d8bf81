"""Whether a workload fits its devices, and sizing it so that it does. `train` and `plan` both go through `fit`."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Mesh

from jaxrl_llm import parallel
from jaxrl_llm.core import activations, sizing
from jaxrl_llm.parallel.capacity import GIB
from jaxrl_llm.plan import memory as counting
from jaxrl_llm.plan import programs
from jaxrl_llm.plan.programs import Program
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.rollout.sizes import cache_tokens_in, token_bytes

PHASES = ("sampling", "update")
_REMEDIES = {
    "sampling": "lower max_new_tokens or data.max_prompt_tokens, leave speed.cache_tokens and speed.slots unset",
    "update": "lower max_new_tokens or data.max_prompt_tokens, leave speed.remat and speed.microbatch_tokens unset, "
    "raise mesh.tensor",
}
_MOST_ATTEMPTS = 4
_MARGIN = 1.1  # A size that is too large is cut by this many times the excess.
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Footprint:
    """What each device holds. A phase that has no program is counted from shapes, which leaves out its scratch."""

    workload: Workload
    sampler: Program | None = None
    update: Program | None = None

    @property
    def capacity(self) -> int:
        return self.workload.step.policy.backend.memory

    @functools.cached_property
    def memory(self) -> dict[str, dict[str, int]]:
        """On one chip: what the trainer's always hold, and what each phase adds or has on chips of its own."""
        workload, code = self.workload, sum(program.code_bytes for program in (self.sampler, self.update) if program)
        versions, is_apart = counting.sampler_weight_parts(workload), workload.sampler_mesh is not None
        sampling = counting.sampler_parts(workload, self.sampler.working_bytes if self.sampler else None)
        update = counting.update_parts(workload, self.update.working_bytes if self.update else None)
        if workload.samples_during_update:
            update |= {"episodes under way": workload.staleness * sum(sampling.values())}
            sampling |= {"other episodes under way": workload.staleness * sum(sampling.values())}
        return {
            "always": counting.state_parts(workload) | {"programs": code} | ({} if is_apart else versions),
            "sampling": sampling | (versions if is_apart else {}),
            "update": update,
            **{name: counting.placed_parts(workload, x) for name, x in workload.placed.items()},
        }

    def parts(self, phase: str) -> dict[str, int]:
        """All that one of its chips then holds."""
        return self.memory[phase] if phase in self.chips else self.memory["always"] | self.memory[phase]

    @property
    def chips(self) -> dict[str, int]:
        """Of the phases that have their own."""
        places = {"sampling": self.workload.sampler_mesh} | {n: x.place for n, x in self.workload.placed.items()}
        return {name: place.size for name, place in places.items() if isinstance(place, Mesh)}

    def excess(self, phase: str) -> int:
        """The bytes by which a phase is too large; negative if it has room."""
        return sum(self.parts(phase).values()) - self.capacity

    @property
    def peak(self) -> str:
        return max(list(self.memory)[1:], key=self.excess)

    @property
    def bytes_per_chip(self) -> int:
        return self.capacity + self.excess(self.peak)

    @property
    def fits(self) -> bool:
        return self.excess(self.peak) <= 0 and all(x.compiled for x in (self.sampler, self.update) if x)

    def largest(self) -> list[dict[str, Any]]:
        """The four largest consumers at the peak."""
        consumers = sorted(self.parts(self.peak).items(), key=lambda item: -item[1])
        return [{"name": name, "bytes": size} for name, size in consumers[:4]]

    def advice(self) -> str:
        """For a run that does not fit: what takes the memory, and what to change."""
        largest = ", ".join(f"{part['name']} ({part['bytes'] / GIB:,.2f} GiB)" for part in self.largest())
        remedy = _REMEDIES.get(self.peak, "give that model more chips")
        return f"The largest consumers: {largest}. To make it fit, set lora.rank, take more devices, or {remedy}."

    def choices(self) -> dict[str, dict[str, Any]]:
        """The layout and the sizes, as config keys."""
        workload, sizes = self.workload, self.workload.sizes
        sampler = {"slots": sizes.shards * sizes.slots, "cache_tokens": sizes.cache_tokens}
        return {
            "mesh": parallel.mesh_sizes(workload.step.policy.mesh),
            "speed": sampler | {"microbatch_tokens": workload.row_length, "remat": workload.remat},
        }


def counted(workload: Workload, cache_tokens: int | None = None) -> Workload:
    """The workload with the cache and the activations that its state leaves room for, unless the cache is given."""
    free = workload.step.policy.backend.memory - sum(Footprint(workload).memory["always"].values())
    for_sampling = for_update = free
    if workload.sampler_mesh:
        for_sampling = workload.step.policy.backend.memory - sum(counting.sampler_weight_parts(workload).values())
    elif workload.samples_during_update:  # Each batch under way has a cache, and half of the memory serves them all.
        for_sampling, for_update = free // (2 * workload.staleness), free // 2
    cache_tokens = cache_tokens or cache_tokens_in(workload.sampling_policy, for_sampling)
    return workload.limited(cache_tokens, sizing.activation_bytes(workload.step, workload.placed, for_update))


def fit(workload: Workload, phases: Sequence[str] = PHASES, may_cut_cache: bool = True) -> Footprint:
    """Compiles the `phases`, and cuts down what was chosen for one that is too large. The result may still not fit.

    Nothing is compiled if what is counted from shapes is already too much.
    """
    found = Footprint(workload)
    for _ in range(_MOST_ATTEMPTS if found.fits else 0):
        needs_update = found.update is None and "update" in phases
        needs_sampler = found.sampler is None and "sampling" in phases and found.workload.step.algorithm.samples
        sampler, update = programs.compile_phases(found.workload, needs_sampler, needs_update)
        found = replace(found, sampler=found.sampler or sampler, update=found.update or update)
        if found.fits:
            return found
        last, smaller = found, _smaller(found, may_cut_cache)
        if smaller is None:
            return found
        _log.info("The %s would need %.2f GiB more. Trying smaller sizes.", found.peak, found.excess(found.peak) / GIB)
        found = smaller
    return last if found.fits else found


def _smaller(found: Footprint, may_cut_cache: bool) -> Footprint | None:
    """With less for the phase at the peak, whose program is dropped. None if that changes nothing."""
    workload, excess = found.workload, int(_MARGIN * max(found.excess(found.peak), 1))
    step, tokens = workload.step, workload.sizes.cache_tokens
    limit = step.learner.microbatching.activation_bytes or 1
    if found.peak == "update":
        used = workload.row_length * activations.bytes_per_token(step.policy, workload.remat)
        smaller = Footprint(workload.limited(step.sampling.cache_tokens, max(used - excess, 1)), found.sampler)
    elif found.peak == "sampling" and may_cut_cache:
        tokens -= workload.sizes.shards * (excess // token_bytes(workload.sampling_policy) + 1)
        smaller = Footprint(workload.limited(max(tokens, 1), limit), None, found.update)
    else:
        return None
    return None if smaller.choices() == found.choices() else smaller
