"""Everything that changes in training, as one pytree."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Int, UInt32

from jaxrl_llm.errors import require
from jaxrl_llm.models import Policy, trees
from jaxrl_llm.models.policy import VALUE_HEAD
from jaxrl_llm.parts import Model
from jaxrl_llm.train.gradient import Learner, Named
from jaxrl_llm.types import Params

if TYPE_CHECKING:
    from jaxrl_llm.train.step import Step


class ModelState(NamedTuple):
    params: Params
    """A copy of the policy holds only the weights that the policy trains, so with LoRA only an adapter.

    A model among the algorithm's `frozen_models` has its matrices in the type that they are multiplied in.
    """
    opt_state: optax.OptState | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    step: Int[Array, ""]
    """How many rollouts have been trained on."""
    draws: Int[Array, ""]
    """How many batches of prompts have been drawn: more than `step` if batches are refilled."""
    key: UInt32[Array, "2"]
    """The data of the run's random key. It never changes: each draw folds in its own number."""
    params: Params
    opt_state: optax.OptState
    """None if the loss does not use the policy."""
    models: dict[str, ModelState] = field(default_factory=dict)
    """The reference, a critic, a teacher: all but the policy."""
    memory: dict[str, Any] = field(default_factory=dict)
    """The states of the parts that have one."""


def copy_of(policy: Policy, model: Model) -> Policy:
    """The policy with the heads that `model` has."""
    if model.scores:
        return policy.with_scores(model.scores)
    return policy.with_value_head if model.value_head and not policy.value_head else policy


def start_model(step: "Step", name: str, params: Params, given: Params | None, inherited: Params | None) -> ModelState:
    """From the policy's `params`, the weights `given` for a model that is no copy, or those of an earlier state."""
    learner = step.learner
    model = step.algorithm.other_models[name]
    require(
        inherited is not None or (given is not None) == (model.name in learner.models),
        f"Give the model '{model.name}' to both `make_step` and `step.init` under `models`, or to neither.",
    )
    if inherited is not None:
        weights = _typed_for_training(learner.policy_of(name, inherited), inherited)
    elif given is None:
        copy = copy_of(learner.policy, model)
        weights = copy.new_heads() | jax.tree.map(jnp.copy, copy.own(learner.policy.split(params)[0]))
    else:
        weights = jax.tree.map(lambda x, like: jnp.array(x, like.dtype), given, learner.models[name].abstract_params)
        if model.blend < 1:
            shapes = [jax.tree.map(jnp.shape, tree | {VALUE_HEAD: None}) for tree in (params, weights)]
            require(
                shapes[0] == shapes[1],
                f"The model '{model.name}' is blended with the policy, so both need the same weights and no adapter.",
            )
            own = {key: params.get(key, part) for key, part in weights.items()}
            weights = optax.incremental_update(weights, own, model.blend)
    policy = learner.policy_of(name, weights)
    if name in step.algorithm.frozen_models:
        return ModelState(policy.narrowed(weights))
    return ModelState(weights, step.optimizer.init(policy.split(weights)[0]) if model.trained else None)


def _typed_for_training(policy: Policy, weights: Params) -> Params:
    """A copy of the weights in the types of `policy.abstract_params`, even if they come from a frozen model."""
    return trees.map_leaves(lambda keys, x: jnp.array(x, trees.get(policy.abstract_params, keys).dtype), weights)


def other_weights(learner: Learner, state: TrainState) -> Named:
    """The whole weights of each model but the policy."""
    frozen = learner.policy.split(state.params)[1]

    def whole(name: str, own: Params) -> Params:
        return learner.policy.join(own, learner.policy_of(name, own).own(frozen))

    return {name: x.params if name in learner.models else whole(name, x.params) for name, x in state.models.items()}


def shardings(learner: Learner, state: TrainState) -> TrainState:
    """Wherever the state holds a tree like a model's weights, such as Adam's moments, it is sharded as they are."""
    models = {name: like_weights(learner.policy_of(name, x.params), x) for name, x in state.models.items()}
    return replace(like_weights(learner.policy, replace(state, models={})), models=models)


def lay_out(learner: Learner, state: TrainState) -> TrainState:
    """Pins the state's layout, so that a step returns what it takes and is compiled once."""
    return jax.lax.with_sharding_constraint(state, shardings(learner, state))


def like_weights(policy: Policy, state: Any) -> Any:
    replicated = policy.layout.sharding()
    models = policy.abstract_params, policy.split(policy.abstract_params)[0]
    mirrored: dict[Any, Params] = {jax.tree.structure(weights): weights for weights in models}

    def mirrors_weights(tree: Any) -> bool:
        return jax.tree.structure(tree) in mirrored

    def lay_out(tree: Any) -> Any:
        if not mirrors_weights(tree):
            return replicated
        weights = mirrored[jax.tree.structure(tree)]
        return jax.tree.map(lambda x, weight: weight.sharding if x.shape == weight.shape else replicated, tree, weights)

    return jax.tree.map(lay_out, state, is_leaf=mirrors_weights)
