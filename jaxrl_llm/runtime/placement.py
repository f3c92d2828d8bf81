"""Models that are kept apart from the trainer's program: on a mesh of their own, or in the host's memory."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_llm import readouts
from jaxrl_llm.constants import LiftingJit
from jaxrl_llm.core import prepare
from jaxrl_llm.core.algorithm import Algorithm
from jaxrl_llm.core.gradient import Learner, Named
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.core.scored import Scored
from jaxrl_llm.core.state import ModelState, TrainState, like_weights
from jaxrl_llm.core.update import update
from jaxrl_llm.errors import require, unknown
from jaxrl_llm.losses.base import Loss, Outputs
from jaxrl_llm.parallel import moved
from jaxrl_llm.parts import POLICY, Model
from jaxrl_llm.rewards import Reward
from jaxrl_llm.rewards.base import Values
from jaxrl_llm.types import Batch, Metrics, Params, Rollout

HOST = "host"


class PlacedModel:
    """A model that is read, and trained on its own terms of the loss, by programs of its own.

    Its state stays in `TrainState.models`, so checkpoints do not depend on where it is. An offloaded one rests in the
    host's memory, and is on the trainer's devices only while its programs run.
    """

    def __init__(self, phases: Phases, name: str, place: Mesh | str) -> None:
        require(isinstance(place, Mesh) or place == HOST, f"The place of '{name}' must be a mesh or '{HOST}'.")
        self.model = phases.algorithm.other_models[name]
        self.place = place
        self.is_offloaded = isinstance(place, str)
        self._phases = phases
        self._on_trainer = phases.generation.policies[name]
        self.policy = policy = self._on_trainer.on(place) if isinstance(place, Mesh) else self._on_trainer
        self.shares_weights = name in phases.generation.copies and bool(policy.split(policy.abstract_params)[1])
        require(
            not (self.is_offloaded and self.shares_weights and policy.has_adapter),
            f"'{name}' shares the policy's frozen weights, so offloading it would save nothing. Leave it in place.",
        )
        _check(phases.algorithm, phases.reward, self.model)
        self.reads = {key: x for key, x in prepare.wanted(phases.algorithm).items() if _is_of(self.model, x)}
        self.loss = phases.algorithm.objective.terms_where(self.owns)
        self._learner = Learner(policy, phases.learner.temperature, phases.learner.microbatching, {name: policy})
        self._shared_weights: Params = {}
        self._read_program = jax.jit(self._read)
        self._values_program = jax.jit(self._values)
        self._train_program = LiftingJit(self._train, donate_argnums=0)

    @property
    def is_read_early(self) -> bool:
        """Whether the collector can read it, since it neither changes nor needs the trainer's devices."""
        return not (self.model.trained or self.is_offloaded)

    def owns(self, term: Loss) -> bool:
        """Whether a term of the loss trains this model."""
        return any(_is_of(self.model, readout) for readout in term.readouts.values())

    def shardings(self, own: ModelState, at_rest: bool = True) -> ModelState:
        on_devices = like_weights(self.policy, own)
        if at_rest and self.is_offloaded:
            return jax.tree.map(lambda x: x.with_memory_kind("pinned_host"), on_devices)
        return on_devices

    def put_in_place(self, own: ModelState) -> ModelState:
        """Moves its state from the trainer's devices."""
        return (jax.device_put if self.is_offloaded else moved)(own, self.shardings(own))

    def copy_to_trainer(self, own: ModelState) -> ModelState:
        """Its weights on the trainer's devices."""
        bare = ModelState(own.params)
        return (jax.device_put if self.is_offloaded else moved)(bare, like_weights(self._on_trainer, bare))

    def read(self, weights: Named, scored: Scored) -> Outputs:
        """What the algorithm reads of it before the updates."""
        return self._run(self._read_program, weights, scored._replace(read={})) if self.reads else {}

    def abstract_read(self, scored: Scored) -> Outputs:
        shapes = jax.eval_shape(self._read, self.policy.abstract_params, {}, scored) if self.reads else {}
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)

    def values(self, weights: Named, rollout: Rollout) -> Values:
        """The reward's components that read it."""
        reward = self._phases.reward
        is_used = reward and self.model.name in reward.model_names
        return self._run(self._values_program, weights, rollout) if is_used else {}

    def train(self, own: ModelState, policy_params: Params, batch: Batch) -> tuple[ModelState, Metrics]:
        """Its updates. `batch` is prepared, on the host, and has its key's data in place of the key."""
        own, metrics = self._train_program(self._loaded(own), self._shared(policy_params), batch)
        return self.put_in_place(own) if self.is_offloaded else own, metrics

    def _run(self, program: Any, weights: Named, argument: Any) -> Any:
        own = self._loaded(ModelState(weights[self.model.name]))
        result = program(own.params, self._shared(weights[POLICY.name]), argument)
        return jax.block_until_ready(result) if self.is_offloaded else result

    def _loaded(self, own: ModelState) -> ModelState:
        return jax.device_put(own, self.shardings(own, at_rest=False)) if self.is_offloaded else own

    def _shared(self, policy_params: Params) -> Params:
        """A copy of the policy has only the weights that are trained, so the rest is brought here once."""
        if self.shares_weights and not self._shared_weights:
            frozen = self.policy.own(self._phases.policy.split(policy_params)[1])
            self._shared_weights = moved(frozen, self.policy.shardings(frozen))
        return self._shared_weights

    def _probe(self, own: Params, shared: Params) -> prepare.ModelProbe:
        return prepare.ModelProbe(self._learner, {}, {self.model.name: self.policy.join(own, shared)})

    def _read(self, own: Params, shared: Params, scored: Scored) -> Outputs:
        batch = self._phases.batch(scored.rollout, scored.values)
        return self.policy.layout.constrain(self._probe(own, shared).read(batch, self.reads))

    def _values(self, own: Params, shared: Params, rollout: Rollout) -> Values:
        assert self._phases.reward
        reward = self._phases.reward.reading(lambda name: name == self.model.name)
        return self.policy.layout.constrain(reward.device_values(rollout, self._probe(own, shared)))

    def _train(self, own: ModelState, shared: Params, batch: Batch) -> tuple[ModelState, Metrics]:
        name, phases, zero = self.model.name, self._phases, jnp.int32(0)
        whole = own._replace(params=self.policy.join(own.params, shared))
        state = TrainState(zero, zero, zero, {}, None, {name: whole})
        batch = replace(batch, key=jax.random.wrap_key_data(batch.need("key")))
        state, metrics = update(self._learner, phases.algorithm, phases.optimizer, state, batch, self.loss)
        own = state.models[name]
        own = own._replace(params=self.policy.split(own.params)[0]) if shared else own
        return own, self.policy.layout.constrain(metrics)


def place_models(phases: Phases, places: Mapping[str, Mesh | str]) -> dict[str, PlacedModel]:
    for name in places.keys() - phases.algorithm.other_models.keys():
        raise unknown("model", name, phases.algorithm.other_models)
    require(
        not places or phases.algorithm.objective.uses_policy,
        "This algorithm leaves the policy alone, so its models belong on the trainer's mesh.",
    )
    return {name: PlacedModel(phases, name, place) for name, place in sorted(places.items())}


def put_in_place(state: TrainState, placed: Mapping[str, PlacedModel]) -> TrainState:
    """From a state that is all on the trainer's mesh, one in which each model is in its place."""
    moved_models = {name: model.put_in_place(state.models[name]) for name, model in placed.items()}
    return replace(state, models=state.models | moved_models)


def local_state(state: TrainState, placed: Mapping[str, PlacedModel], include: Collection[str] = ()) -> TrainState:
    """The state without the placed models, except for copies of the weights of those to `include`."""
    models = {name: own for name, own in state.models.items() if name not in placed}
    models |= {name: model.copy_to_trainer(state.models[name]) for name, model in placed.items() if name in include}
    return replace(state, models=models)


def _is_of(model: Model, readout: Any) -> bool:
    return model.name in {x.name for x in readouts.models_of(readout)}


def _check(algorithm: Algorithm, reward: Reward | None, model: Model) -> None:
    def refuse_unless(condition: bool, reason: str) -> None:
        require(
            condition, f"The model '{model.name}' cannot be placed apart, since {reason}. Leave it with the trainer."
        )

    declared = algorithm.declared
    refuse_unless(model.name not in {x.name for x in declared.models}, "it samples, or a hook or transform uses it")
    for readout in (*declared.reads.values(), *declared.readouts.values()):
        refuse_unless(
            not _is_of(model, readout) or len(readouts.models_of(readout)) == 1,
            "it is compared with another over the whole vocabulary",
        )
    for term in algorithm.objective.terms:
        if any(marks := [_is_of(model, readout) for readout in term.readouts.values()]):
            refuse_unless(all(marks) and not term.uses_policy, "one term of the loss needs both it and another model")
    refuse_unless(not (model.trained and reward and model.name in reward.model_names), "it learns while it rewards")
