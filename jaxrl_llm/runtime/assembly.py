"""Choosing a step's prompt source, collector and updater. Nothing after this asks which kind it has."""

from collections.abc import Mapping
from dataclasses import replace

import jax
from jax.sharding import Mesh

from jaxrl_llm.core.generation import Generation
from jaxrl_llm.core.gradient import Named
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.core.scored import Scored
from jaxrl_llm.curricula import Syllabus
from jaxrl_llm.data import Formatting
from jaxrl_llm.errors import require
from jaxrl_llm.responses import sampled
from jaxrl_llm.runtime.asynchronous import Ahead
from jaxrl_llm.runtime.collectors import Collector, Jitted, OnHost, Reading, unplaced
from jaxrl_llm.runtime.placement import place_models
from jaxrl_llm.runtime.policy_probe import PolicyProbe
from jaxrl_llm.runtime.prompts import ByCurriculum, InOrder, PromptSource
from jaxrl_llm.runtime.refilling import Refilling
from jaxrl_llm.runtime.sampler_weights import OnCopy, SamplerWeights
from jaxrl_llm.runtime.updaters import Local, Placed
from jaxrl_llm.types import Prompts


class Runtime:
    """Makes the programs of one step, each of them once. So what a plan compiles ahead serves the run.

    Args:
        places: by name, a mesh or "host" for each model that is kept apart from the trainer.
    """

    def __init__(self, phases: Phases, formatting: Formatting, places: Mapping[str, Mesh | str]) -> None:
        self.placed = place_models(phases, places)
        self._phases = phases
        self._formatting = formatting
        self._samplers: dict[Mesh | None, Jitted | OnHost] = {}
        self._collectors: dict[Mesh | None, Collector] = {}
        self._updaters: dict[bool, Local | Placed] = {}

    def prompt_source(self, syllabus: Syllabus, bundle: int = 1) -> PromptSource:
        curriculum = self._phases.algorithm.curriculum
        if curriculum is None:
            return InOrder(syllabus, bundle)
        require(bundle == 1, "A curriculum chooses single rows. Set data.bundle to 1.")
        probe = PolicyProbe(self._phases, self._plain_sampler(), syllabus.dataset, syllabus.count)
        return ByCurriculum(curriculum, syllabus, probe)

    def sampler(self, mesh: Mesh | None = None) -> Jitted | OnHost:
        """The collector of one round of sampling, by default on the trainer's mesh."""
        if mesh not in self._samplers:
            generation = self._phases.generation
            self._samplers[mesh] = self._sampler_of(generation.on(mesh) if mesh else generation)
        return self._samplers[mesh]

    def collector(self, mesh: Mesh | None = None, staleness: int = 0, last_step: int = 0) -> Collector:
        """The collector of a training step's batch.

        Args:
            mesh: the sampler's, if it has one of its own.
            staleness: how many steps the sampler runs ahead. It stops doing so at `last_step`.
        """
        if not (self._phases.algorithm.samples and (mesh or staleness)):
            return self._synchronous(None)
        inner, copy = self._synchronous(mesh), SamplerWeights(self._phases, self.placed, mesh)
        if not staleness:
            return OnCopy(inner, copy)
        trainer_mesh = self._phases.policy.mesh
        return Ahead(inner, copy, staleness, (trainer_mesh, mesh or trainer_mesh), last_step)

    def updater(self, donate: bool = False) -> Local | Placed:
        if donate not in self._updaters:
            phases = self._phases
            self._updaters[donate] = Placed(phases, self.placed, donate) if self.placed else Local(phases, donate)
        return self._updaters[donate]

    def abstract_scored(self, weights: Named, prompts: Prompts) -> Scored:
        """The shapes of the usual batch that a collector hands to the updater."""
        scored = self.sampler().abstract(weights, prompts)
        return unplaced(jax.eval_shape(self._phases.generation.refilled, None, scored))

    def _synchronous(self, mesh: Mesh | None) -> Collector:
        if mesh not in self._collectors:
            collector: Collector = self.sampler(mesh)
            if self._phases.algorithm.refill:
                collector = Refilling(collector, self._phases.generation)
            if early := [model for model in self.placed.values() if model.is_read_early]:
                collector = Reading(collector, early)
            self._collectors[mesh] = collector
        return self._collectors[mesh]

    def _plain_sampler(self) -> Collector:
        """No strategy, hint or stored response has a part in measuring the policy."""
        generation = self._phases.generation
        if generation.strategy or len(generation.responses.traits) > 1:
            return self._sampler_of(replace(generation, responses=sampled(), strategy=None))
        return self.sampler()

    def _sampler_of(self, generation: Generation) -> Jitted | OnHost:
        if generation.plays_on_host:
            return OnHost(generation, self._formatting, self.placed)
        return Jitted(generation, self.placed)
