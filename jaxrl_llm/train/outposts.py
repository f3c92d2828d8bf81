"""Models that are kept apart from the trainer's program: on a mesh of their own, or in the host's memory."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_llm import readouts
from jaxrl_llm.errors import require, unknown
from jaxrl_llm.losses.base import Loss, Outputs
from jaxrl_llm.parallel import moved
from jaxrl_llm.parts import Model
from jaxrl_llm.rewards import Reward
from jaxrl_llm.rewards.base import Values
from jaxrl_llm.train import preparation
from jaxrl_llm.train.algorithm import Algorithm
from jaxrl_llm.train.gradient import Learner
from jaxrl_llm.train.pool import Pool
from jaxrl_llm.train.state import ModelState, TrainState, like_weights
from jaxrl_llm.train.update import update
from jaxrl_llm.types import Batch, Metrics, Params, Rollout

if TYPE_CHECKING:
    from jaxrl_llm.train.step import Step

HOST = "host"


class Outpost:
    """Its state stays in `TrainState.models`, so checkpoints do not depend on where it is.

    It is read, and trained on its own terms of the loss, by programs of its own. An offloaded one is on the trainer's
    devices only while those run.
    """

    def __init__(self, step: "Step", name: str, place: Mesh | str) -> None:
        require(isinstance(place, Mesh) or place == HOST, f"The place of '{name}' must be a mesh or '{HOST}'.")
        self.model, self.is_offloaded = step.algorithm.other_models[name], isinstance(place, str)
        self.place, self._step, self._home = place, step, step.policies[name]
        self.policy = policy = self._home.on(place) if isinstance(place, Mesh) else self._home
        self._learner = Learner(policy, step.learner.temperature, step.learner.microbatching, {name: policy})
        self.shares_weights = name not in step.learner.models and bool(policy.split(policy.abstract_params)[1])
        self._base = dict[str, Any]()
        require(
            not (self.is_offloaded and self.shares_weights and policy.has_adapter),
            f"'{name}' shares the policy's frozen weights, so offloading it would save nothing. Leave it in place.",
        )
        _check(step.algorithm, step.reward, self.model)
        self.reads = {key: x for key, x in preparation.wanted(step.algorithm).items() if _is_of(self.model, x)}
        self.loss = step.algorithm.objective.terms_where(self.owns)
        self._programs: dict[str, Any] = {
            "read": jax.jit(self.read_from),
            "values": jax.jit(self._values),
            "train": jax.jit(self._train, donate_argnums=0),
        }

    def owns(self, term: Loss) -> bool:
        return any(_is_of(self.model, readout) for readout in term.readouts.values())

    def shardings(self, own: ModelState, at_rest: bool = True) -> ModelState:
        found = like_weights(self.policy, own)
        is_away = at_rest and self.is_offloaded
        return jax.tree.map(lambda x: x.with_memory_kind("pinned_host"), found) if is_away else found

    def settled(self, own: ModelState) -> ModelState:
        """From the trainer's devices to its place."""
        return (jax.device_put if self.is_offloaded else moved)(own, self.shardings(own))

    def at_home(self, own: ModelState) -> ModelState:
        """A copy of its weights on the trainer's devices."""
        bare = ModelState(own.params)
        return (jax.device_put if self.is_offloaded else moved)(bare, like_weights(self._home, bare))

    def read(self, state: TrainState, pool: Pool) -> Outputs:
        """What the algorithm reads of it before the updates."""
        return self._run("read", state, pool._replace(memory=None, read={})) if self.reads else {}

    def values(self, state: TrainState, rollout: Rollout) -> Values:
        """The reward's components that read it."""
        reward = self._step.reward
        return self._run("values", state, rollout) if reward and self.model.name in reward.model_names else {}

    def train(self, state: TrainState, batch: Batch) -> tuple[ModelState, Metrics]:
        """`batch` is prepared, on the host, and has its key's data."""
        own, metrics = self._programs["train"](self._loaded(state.models[self.model.name]), self._frozen(state), batch)
        return self.settled(own) if self.is_offloaded else own, metrics

    def _run(self, program: str, state: TrainState, argument: Any) -> Any:
        own = self._loaded(ModelState(state.models[self.model.name].params))
        found = self._programs[program](own.params, self._frozen(state), argument)
        return jax.block_until_ready(found) if self.is_offloaded else found

    def _loaded(self, own: ModelState) -> ModelState:
        return jax.device_put(own, self.shardings(own, at_rest=False)) if self.is_offloaded else own

    def _frozen(self, state: TrainState) -> Params:
        """A copy of the policy has only the weights that are trained, so the rest is brought here once."""
        if self.shares_weights and not self._base:
            frozen = self.policy.own(self._step.policy.split(state.params)[1])
            self._base = moved(frozen, self.policy.shardings(frozen))
        return self._base

    def _models(self, own: Params, frozen: Params) -> preparation.Models:
        return preparation.Models(self._learner, {}, {self.model.name: self.policy.join(own, frozen)})

    def read_from(self, own: Params, frozen: Params, pool: Pool) -> Outputs:
        """`read` as a pure function."""
        found = self._models(own, frozen).read(self._step.batch(pool.rollout, pool.values), self.reads)
        return self.policy.layout.constrain(found)

    def _values(self, own: Params, frozen: Params, rollout: Rollout) -> Values:
        assert self._step.reward
        reward = self._step.reward.reading(lambda model: model == self.model.name)
        return self.policy.layout.constrain(reward.device_values(rollout, self._models(own, frozen)))

    def _train(self, own: ModelState, frozen: Params, batch: Batch) -> tuple[ModelState, Metrics]:
        name, step, zero = self.model.name, self._step, jnp.int32(0)
        state = TrainState(
            zero, zero, zero, {}, None, {name: own._replace(params=self.policy.join(own.params, frozen))}
        )
        batch = replace(batch, key=jax.random.wrap_key_data(batch.need("key")))
        state, metrics = update(self._learner, step.algorithm, step.optimizer, state, batch, self.loss)
        own = state.models[name]
        own = own._replace(params=self.policy.split(own.params)[0]) if frozen else own
        return own, self.policy.layout.constrain(metrics)


def make_outposts(step: "Step", places: Mapping[str, Mesh | str]) -> dict[str, Outpost]:
    for name in places.keys() - step.algorithm.other_models.keys():
        raise unknown("model", name, step.algorithm.other_models)
    require(
        not places or step.algorithm.objective.uses_policy,
        "This algorithm leaves the policy alone, so its models belong on the trainer's mesh.",
    )
    return {name: Outpost(step, name, place) for name, place in sorted(places.items())}


def joined_metrics(trainers: Metrics, *others: Metrics) -> dict[str, Any]:
    """The loss is the sum of all sides' terms. Each side rejects its own update."""
    sides = trainers, *others
    return functools.reduce(lambda a, b: b | a, sides) | {
        "loss": sum(x["loss"] for x in sides),
        "update/rejected": max(x["update/rejected"] for x in sides),
    }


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
