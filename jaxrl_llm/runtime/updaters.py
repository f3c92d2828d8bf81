"""Updaters run `Phases.learn` on a collector's result."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax

from jaxrl_llm import masked
from jaxrl_llm.constants import LiftingJit
from jaxrl_llm.core.packing import Room, room_for
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.core.scored import Scored
from jaxrl_llm.core.state import TrainState, lay_out, own_weights
from jaxrl_llm.parallel import hosts
from jaxrl_llm.runtime.placement import PlacedModel, local_state
from jaxrl_llm.types import Batch, Metrics


class Updated(NamedTuple):
    state: TrainState
    metrics: Metrics
    """On the host."""
    advantages: Any
    """`[B,G,T]` on the host, as the loss saw them: 0 for a token without loss. None if the algorithm has none."""


class Updater(Protocol):
    def __call__(self, state: TrainState, scored: Scored) -> Updated: ...


class Local:
    """The whole update as one program on the trainer's mesh. With `donate` the new state takes the old one's memory."""

    def __init__(self, phases: Phases, donate: bool) -> None:
        self._phases = phases
        self._program = LiftingJit(self._learn, static_argnums=2, donate_argnums=(0,) if donate else ())

    def __call__(self, state: TrainState, scored: Scored) -> Updated:
        learner = self._phases.learner
        room = None if learner.microbatching.tokens else room_for(scored.rollout, learner.policy.backend.row)
        state, *results = self._program(state, scored, room)
        return Updated(state, *hosts.awaited(results, is_update=True))

    def trace(self, state: TrainState, scored: Scored) -> jax.stages.Traced:
        """The program as a call runs it on the longest sequences, for abstract arguments."""
        return self._program.trace(state, scored, None)

    def _learn(self, state: TrainState, scored: Scored, room: int | None) -> Updated:
        phases = self._phases
        if room:
            measured = Room(room, phases.batch(scored.rollout, scored.values))
            phases = replace(phases, learner=replace(phases.learner, room=measured))
        state, batch = phases.prepare_pool(state, scored)
        advantages = None if batch.advantages is None else masked.per_token(batch.advantages, batch.mask)
        state, metrics = phases.update(state, batch, scored.metrics)
        return Updated(state, metrics, phases.policy.layout.constrain(advantages))


class Placed:
    """For a run with models that have programs of their own.

    Each is read before the update, and trained on its own terms of the loss: at the same time as the policy if it has
    a mesh, and after it if it is offloaded.
    """

    def __init__(self, phases: Phases, placed: Mapping[str, PlacedModel], donate: bool) -> None:
        self._phases = phases
        self._placed = placed
        self._trained = {name: model for name, model in placed.items() if model.loss}
        self._local = Local(phases, donate)
        self._loss = phases.algorithm.objective.terms_where(lambda term: not any(x.owns(term) for x in placed.values()))
        self._prepare = LiftingJit(self._prepared, donate_argnums=(0,) if donate else ())
        self._update = LiftingJit(self._updated, donate_argnums=(0,) if donate else ())

    def __call__(self, state: TrainState, scored: Scored) -> Updated:
        readouts = [
            model.read(own_weights(state), scored) for model in self._placed.values() if not model.is_read_early
        ]
        scored = scored._replace(read=functools.reduce(operator.or_, hosts.awaited(readouts), scored.read))
        if self._trained:
            return self._side_by_side(state, scored)
        updated = self._local(local_state(state, self._placed), scored)
        return updated._replace(state=replace(updated.state, models=state.models | updated.state.models))

    def trace(self, state: TrainState, scored: Scored) -> jax.stages.Traced:
        """The trainer's share of the update as one program, for abstract arguments."""
        read = {name: x for model in self._placed.values() for name, x in model.abstract_read(scored).items()}
        state, scored = local_state(state, self._placed), scored._replace(read=read)
        return (jax.jit(self._share, donate_argnums=0) if self._trained else self._local).trace(state, scored)

    def _side_by_side(self, state: TrainState, scored: Scored) -> Updated:
        local, batch = self._prepare(local_state(state, self._placed), scored)
        batch = hosts.awaited(batch)
        others = {
            name: model.train(state.models[name], local.params, batch)
            for name, model in self._trained.items()
            if not model.is_offloaded
        }
        local, metrics = self._update(local, batch, scored.metrics)
        metrics = hosts.awaited(metrics, is_update=True)
        others |= {
            name: model.train(state.models[name], local.params, batch)
            for name, model in self._trained.items()
            if model.is_offloaded
        }
        metrics = _joined(metrics, *hosts.awaited([own_metrics for _, own_metrics in others.values()]))
        models = state.models | local.models | {name: model for name, (model, _) in others.items()}
        advantages = (
            None if batch.advantages is None else hosts.computed_alone(masked.per_token, batch.advantages, batch.mask)
        )
        return Updated(replace(local, models=models), metrics, advantages)

    def _prepared(self, state: TrainState, scored: Scored) -> tuple[TrainState, Batch]:
        """The batch goes to the host, so it has its key's data in place of the key."""
        state, batch = self._phases.prepare_pool(state, scored)
        batch = replace(batch, key=jax.random.key_data(batch.need("key")))
        return lay_out(self._phases.learner, state), self._phases.policy.layout.constrain(batch)

    def _updated(self, state: TrainState, batch: Batch, known: Metrics) -> tuple[TrainState, Metrics]:
        batch = replace(batch, key=jax.random.wrap_key_data(batch.need("key")))
        return self._phases.update(state, batch, known, self._loss)

    def _share(self, state: TrainState, scored: Scored) -> tuple[TrainState, Metrics]:
        return self._updated(*self._prepared(state, scored), scored.metrics)


def _joined(trainers: Metrics, *others: Metrics) -> dict[str, Any]:
    """The loss is the sum of all sides' terms. Each side rejects its own update."""
    sides = trainers, *others
    return functools.reduce(lambda later, earlier: earlier | later, sides) | {
        "loss": sum(side["loss"] for side in sides),
        "update/rejected": max(side["update/rejected"] for side in sides),
    }
