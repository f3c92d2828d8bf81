"""A training step for users to call: the pure phases, and the programs that run them outside `jax.jit`."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.core import sizing
from jaxrl_llm.core.algorithm import Algorithm
from jaxrl_llm.core.checks import check_models, check_sampling
from jaxrl_llm.core.generation import NOT_PURE
from jaxrl_llm.core.gradient import Learner, Named
from jaxrl_llm.core.initial import initial_state
from jaxrl_llm.core.packing import Microbatching
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.core.state import TrainState, own_weights, shardings
from jaxrl_llm.data import Example, Formatting
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.models import Policy
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.base import JittedFunction, Reward
from jaxrl_llm.rollout import Sampling
from jaxrl_llm.rollout.sizes import cache_tokens_in
from jaxrl_llm.runtime.assembly import Runtime
from jaxrl_llm.runtime.placement import put_in_place
from jaxrl_llm.runtime.prompts import Given, PromptSource
from jaxrl_llm.runtime.refilling import refilled_in_program
from jaxrl_llm.train.loop import steps
from jaxrl_llm.train.model_sources import other_policies, read_sources
from jaxrl_llm.types import Metrics, Params, Prompts

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Step(Phases):
    """One step of training, as `make_step` returns it: `state, metrics = step(state, prompts)`.

    It is `step.learn(state, step.pool(*step.collect(state, prompts)))`, and each of those is a pure function.
    """

    formatting: Formatting = field(default_factory=Formatting)
    places: Mapping[str, Mesh | str] = field(default_factory=dict)

    def init(
        self,
        params: Params,
        key: Array,
        prompts: Prompts | None = None,
        models: Named | None = None,
        inherited: Named | None = None,
    ) -> TrainState:
        """The state before the first step. It has its own copy of `params`, so donating it leaves them alone.

        Args:
            prompts: any batch of them, for an algorithm that keeps a buffer.
            models: the weights of the models that `make_step` was given. Those of a model with a `source` are read.
            inherited: by name, the `params` that models had in another state, from which they go on.
        """
        given = read_sources(self, skip={*(models or {}), *(inherited or {})}) | dict(models or {})
        return put_in_place(self._initial_state(params, key, prompts, given, inherited or {}), self.runtime.placed)

    def __call__(
        self, state: TrainState, prompts: Prompts, examples: Sequence[Example] | None = None
    ) -> tuple[TrainState, Metrics]:
        """Samples responses to `prompts`, scores them and updates the weights.

        Args:
            examples: what `prompts.ids` index. A reward, environment or strategy that runs in Python needs them.
        """
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, prompts)))
        rounds = self.algorithm.refill.rounds if self.algorithm.refill else 1
        self._check_call(is_traced, examples, len(prompts.length), rounds)
        batches = jax.tree.map(lambda x: jnp.asarray(x).reshape(rounds, -1, *x.shape[1:]), prompts)

        def of_round(round: Any) -> Prompts:
            return jax.tree.map(lambda x: x[round], batches)

        if not is_traced:
            return self.on_prompts_from(Given(of_round, examples or ()), state)
        if rounds > 1:
            return self.learn(state, refilled_in_program(self, state, of_round))
        return self.learn(state, self.pool(*self.collect(state, prompts)))

    def on_prompts_from(self, source: PromptSource, state: TrainState) -> tuple[TrainState, Metrics]:
        """One turn of the training loop."""
        done = int(hosts.fetch(state.step))
        info = next(steps(state, source, self.runtime.collector(), self.runtime.updater(), done))
        return info.state, info.metrics

    def abstract_state(self, prompts: Prompts | None = None) -> TrainState:
        """The shapes, types and shardings of the state, without any weights. Restoring a checkpoint needs them."""
        models = {name: policy.abstract_params for name, policy in self.learner.models.items()}
        key = jax.ShapeDtypeStruct((2,), jnp.uint32)
        shapes = jax.eval_shape(self._initial_state, self.policy.abstract_params, key, prompts, models, {})
        layout = shardings(self.learner, shapes)
        layout.models.update({name: x.shardings(shapes.models[name]) for name, x in self.runtime.placed.items()})
        return jax.tree.map(lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), shapes, layout)

    def weights(self, state: TrainState) -> Named:
        """The whole weights of every model in the state, by name. The policy's are under "policy"."""
        return self.generation.whole(own_weights(state))

    def limited(self, cache_tokens: int | None, activation_bytes: int) -> "Step":
        """The same step with these limits on its cache and on its activations."""
        microbatching = replace(self.learner.microbatching, activation_bytes=activation_bytes)
        learner = replace(self.learner, microbatching=microbatching)
        return replace(self, learner=learner, sampling=replace(self.sampling, cache_tokens=cache_tokens))

    @functools.cached_property
    def runtime(self) -> Runtime:
        return Runtime(self, self.formatting, self.places)

    @functools.cached_property
    def _initial_state(self) -> Any:
        return jax.jit(functools.partial(initial_state, self))

    def _check_call(self, is_traced: bool, examples: Sequence[Example] | None, prompts: int, rounds: int) -> None:
        require(
            not self.algorithm.curriculum,
            "This algorithm's curriculum chooses the prompts. Take steps with `train.Course(step, dataset, count)`.",
        )
        require(
            not (is_traced and self.places), "Models that are kept apart need programs of their own. Drop `jax.jit`."
        )
        if is_traced or examples is None:
            self.generation.check_is_pure()
            for name in self.reward.on_host if self.reward else ():
                raise UserError(NOT_PURE.format(f"reward '{name}'"))
        require(
            prompts % rounds == 0,
            f"This algorithm samples in up to {rounds} rounds, so it needs {rounds} equal batches of prompts in one.",
        )


def make_step(
    policy: Policy,
    algorithm: Algorithm,
    reward: Reward | JittedFunction | None,
    optimizer: optax.GradientTransformation,
    sampling: Sampling | None = None,
    microbatching: Microbatching | None = None,
    models: Mapping[str, Policy] | None = None,
    formatting: Formatting | None = None,
    places: Mapping[str, Mesh | str] | None = None,
) -> Step:
    """Builds a training step, which samples responses, scores them, and updates the weights once on them.

    With jitted rewards the step is pure. It is then one XLA program, and runs under `lax.scan` and `jax.vmap`. With a
    host reward call `step(state, prompts, examples)` unjitted, where `examples` is what `prompts.ids` index.

    What `sampling` and `microbatching` leave open is chosen from the model and the devices' memory.

    Args:
        policy: the model to train.
        algorithm: a recipe's, or your own.
        reward: a `Reward`, or an array function of a `Rollout`. An offline algorithm uses neither it nor `sampling`.
        optimizer: any of optax's.
        sampling: the number of responses to a prompt, their length and the temperature.
        microbatching: how the update is cut up to fit the devices.
        models: by name, those of the algorithm's and the reward's other models that are neither copies of the policy
            nor loaded from their `source`.
        formatting: the one that the prompts were encoded with, for those that a strategy makes.
        places: by name, a mesh of its own or "host" for a model that is kept apart. The step is then not pure.

    Example:
        >>> policy, params = jrl.models.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> reward = jrl.rewards.last_number(policy.tokenizer)
        >>> step = jrl.make_step(policy, jrl.recipes.grpo(), reward, optax.adamw(1e-5), jrl.Sampling(4, 8))
        >>> prompts = jrl.data.encode(policy.tokenizer, jrl.envs.arithmetic(2))
        >>> state, metrics = jax.jit(step)(step.init(params, jax.random.key(0)), prompts)
        >>> int(state.step), 0 <= float(metrics["reward/mean"]) <= 1
        (1, True)
    """
    sampling = sampling or Sampling()
    check_sampling(algorithm, sampling)
    scorer = Reward.of(reward) if reward and algorithm.samples else None
    algorithm = algorithm.holding(*scorer.models if scorer else ())
    models = other_policies(policy, algorithm, models or {})
    check_models(algorithm, policy, models)
    if sampling.int8 and algorithm.lacks_correction:
        _log.warning("Nothing corrects for the int8 sampler, which biases the gradient. Set importance_cap=2.")
    require(reward is not None or not algorithm.samples, "This algorithm samples, so it needs a reward. Give one.")
    temperature = sampling.temperature if algorithm.samples else 1.0
    actors = algorithm.strategy.actors if algorithm.strategy else {}
    learner = Learner(policy, temperature, microbatching or Microbatching(), models, actors)
    return _sized(Step(learner, algorithm, scorer, optimizer, sampling, formatting or Formatting(), places or {}))


def _sized(step: Step) -> Step:
    """The step with a limit on its cache and on its activations, where it had none."""
    placed = step.runtime.placed
    free = step.policy.backend.memory - sizing.resident_bytes(step, placed)
    cache_tokens = step.sampling.cache_tokens or cache_tokens_in(step.policy.sampler(step.sampling.int8), free)
    activation_bytes = step.learner.microbatching.activation_bytes or sizing.activation_bytes(step, placed, free)
    return step.limited(cache_tokens, activation_bytes)
