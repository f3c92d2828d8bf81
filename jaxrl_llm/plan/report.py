"""A plan: whether a workload fits a slice, what takes the memory, and what a step would cost."""

from dataclasses import dataclass
from typing import Any

from jaxrl_llm.plan import costs, measured
from jaxrl_llm.plan.footprint import Footprint
from jaxrl_llm.plan.slices import Slice


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    target: Slice

    @property
    def is_compiled(self) -> bool:
        found = self.footprint
        programs = [found.update, *[found.sampler] * found.workload.step.algorithm.samples]
        return all(program and program.compiled for program in programs)

    def summary(self) -> dict[str, Any]:
        found, target = self.footprint, self.target
        workload, choices = found.workload, found.choices()
        sampler = update = None
        if self.is_compiled:
            sampler = found.sampler and measured.sampler(workload, target, found.sampler)
            update = found.update and measured.update(workload, target, found.update)
        return {
            "topology": target.name,
            "slices": target.count,
            "chips": target.chips * target.count,
            "fits": found.fits,
            "compiled": self.is_compiled,
            "bytes_per_chip": found.bytes_per_chip,
            "capacity_bytes": found.capacity,
            "peak": found.peak,
            "largest": found.largest(),
            "advice": None if found.fits else found.advice(),
            "memory": found.memory,
            "own_chips": found.chips,
            **choices,
            "sampler": {
                "slots": choices["speed"]["slots"],
                "cache_tokens": choices["speed"]["cache_tokens"],
                "host_loops": sampler and sampler.host_loops,
                "gathered_weight_bytes": sampler and sampler.gathered_weight_bytes,
            },
            "workload": {
                "prompts": workload.prompts,
                "responses": workload.responses,
                "prompt_tokens": workload.prompt_tokens,
                "new_tokens": workload.new_tokens,
            },
            "estimate": costs.estimate(workload, target, sampler, update) if self.is_compiled else None,
        }
