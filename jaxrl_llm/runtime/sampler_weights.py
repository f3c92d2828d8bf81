"""The sampler's own copy of the weights, for when it has its own mesh or runs ahead of the trainer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_llm.core.gradient import Named
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.errors import require
from jaxrl_llm.parallel import moved
from jaxrl_llm.parts import POLICY
from jaxrl_llm.runtime.collectors import Collected, Collector, Request
from jaxrl_llm.runtime.placement import PlacedModel
from jaxrl_llm.runtime.timing import Times


class SamplerWeights:
    """`sampler_weights(weights)` is a copy of what the sampler needs, which outlives the trainer's next update.

    The copy is on the sampler's mesh, in the type that it is multiplied in. Weights that never change are sent once.
    """

    def __init__(self, phases: Phases, placed: Mapping[str, PlacedModel], mesh: Mesh | None = None) -> None:
        self._phases = phases
        self._placed = placed
        self._mesh = mesh
        self._policies = (phases.generation.on(mesh) if mesh else phases.generation).policies
        self._constant: Named = {}
        self._copy = jax.jit(self._narrowed)
        for name in placed.keys() & phases.generation.model_names if mesh else ():
            require(
                not placed[name].is_offloaded,
                f"The sampler has its own devices, so '{name}' would hold up the trainer's. Give it some, or no place.",
            )

    def __call__(self, weights: Named) -> Named:
        changing, constant = self._needed(weights)
        if not self._constant:
            self._constant = self._sent(constant)
        return self._joined(weights, self._sent(changing), self._constant)

    def abstract(self, weights: Named) -> Named:
        """The same for abstract weights."""

        def placed(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        def sent(some: Named) -> Named:
            policies = self._policies
            shapes = {name: jax.eval_shape(policies[name].narrowed, x) for name, x in some.items()}
            return {name: jax.tree.map(placed, x, policies[name].shardings(x)) for name, x in shapes.items()}

        changing, constant = self._needed(weights)
        return self._joined(weights, sent(changing), sent(constant))

    def _needed(self, weights: Named) -> tuple[Named, Named]:
        """By model, the weights that may change, and those that do not."""
        trained, frozen = self._phases.policy.split(weights[POLICY.name])
        changing, constant = {POLICY.name: trained}, {POLICY.name: frozen}
        for name in sorted(self._phases.generation.model_names - {POLICY.name, *self._placed}):
            kind = constant if name in self._phases.algorithm.frozen_models else changing
            kind[name] = weights[name]
        return changing, constant

    def _joined(self, weights: Named, changing: Named, constant: Named) -> Named:
        """A placed model that is not trained needs no copy."""
        in_place = {name: weights[name] for name, x in self._placed.items() if not x.model.trained}
        policy = self._phases.policy.join(changing[POLICY.name], constant[POLICY.name])
        return {**changing, **constant, **in_place, POLICY.name: policy}

    def _sent(self, weights: Named) -> Named:
        copies = self._copy(weights)
        if not self._mesh:
            return copies
        return {name: moved(x, self._policies[name].shardings(x)) for name, x in copies.items()}

    def _narrowed(self, weights: Named) -> Named:
        policies = self._phases.generation.policies
        return {
            name: policies[name].lay_out(jax.tree.map(jnp.copy, policies[name].narrowed(x)))
            for name, x in weights.items()
        }


class OnCopy(Collector):
    """Sends the weights to the sampler's mesh before each batch."""

    def __init__(self, inner: Collector, copy: SamplerWeights) -> None:
        self._inner = inner
        self._copy = copy

    def __call__(self, request: Request) -> Collected:
        times = Times()
        with times.of("transfer"):
            weights = self._copy(request.weights)
        collected = self._inner(request._replace(weights=weights))
        return collected._replace(metrics=collected.metrics | times)
