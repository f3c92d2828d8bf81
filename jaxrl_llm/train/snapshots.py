"""The sampler's own copy of what it needs of the state."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_llm.errors import require
from jaxrl_llm.parallel import hosts, moved, turns
from jaxrl_llm.parts import POLICY
from jaxrl_llm.train.gradient import Named
from jaxrl_llm.train.state import ModelState, TrainState
from jaxrl_llm.train.step import Step


class Snapshots:
    """`snapshots(state)` is a state for `snapshots.step`, which outlives the trainer's.

    Its weights are on the sampler's mesh, in the type that they are multiplied in. Constant ones are sent once.
    """

    def __init__(self, step: Step, mesh: Mesh | None = None) -> None:
        self._trainer, self._mesh = step, mesh
        self._constant: Named = {}
        self.step = replace(step, learner=step.learner.on(mesh)) if mesh else step
        for name in step.outposts.keys() & (step.reward.model_names if step.reward and mesh else set()):
            require(
                not step.outposts[name].is_offloaded,
                f"The sampler has its own devices, so '{name}' would hold up the trainer's. Give it some, or no place.",
            )
        self._copy = jax.jit(self._narrowed)

    def __call__(self, state: TrainState) -> TrainState:
        changing, constant = self._needed(state)
        if not self._constant:
            self._constant = self._sent(constant)
        return self._assembled(state, self._sent(changing), self._constant, *hosts.fetch((state.step, state.key)))

    def abstract(self, state: TrainState) -> TrainState:
        """For an abstract state."""
        policies, replicated = self.step.policies, self.step.policy.layout.sharding()

        def placed(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        halves = (
            {
                name: jax.tree.map(placed, jax.eval_shape(policies[name].narrowed, x), policies[name].shardings(x))
                for name, x in half.items()
            }
            for half in self._needed(state)
        )
        return self._assembled(
            state, next(halves), next(halves), placed(state.step, replicated), placed(state.key, replicated)
        )

    def _needed(self, state: TrainState) -> tuple[Named, Named]:
        """By model, the weights that may change, and those that do not."""
        step, algorithm = self._trainer, self._trainer.algorithm
        used = {x.name for x in (algorithm.strategy or algorithm.responses).models}
        used = used.union(step.reward.model_names if step.reward else ()) - {POLICY.name, *step.outposts}
        trained, frozen = step.policy.split(state.params)
        changing, constant = {POLICY.name: trained}, {POLICY.name: frozen}
        for name in sorted(used):
            (constant if name in algorithm.frozen_models else changing)[name] = state.models[name].params
        return changing, constant

    def _assembled(self, state: TrainState, changing: Named, constant: Named, step: Any, key: Any) -> TrainState:
        models = {name: ModelState(x) for name, x in {**changing, **constant}.items() if name != POLICY.name}
        models |= {name: state.models[name] for name, x in self.step.outposts.items() if not x.model.trained}
        params = self.step.policy.join(changing[POLICY.name], constant[POLICY.name])
        return TrainState(step, step, key, params, None, models)

    def _sent(self, weights: Named) -> Named:
        copies = self._copy(weights)
        if not self._mesh:
            return copies
        if not hosts.spans(self._mesh.devices.flat):  # The transfer is then a program on both meshes.
            turns.settle()
        return {name: moved(x, self.step.policies[name].shardings(x)) for name, x in copies.items()}

    def _narrowed(self, weights: Named) -> Named:
        policies = self._trainer.policies
        return {
            name: policies[name].lay_out(jax.tree.map(jnp.copy, policies[name].narrowed(x)))
            for name, x in weights.items()
        }
