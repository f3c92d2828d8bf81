"""One whole training step as a pure function: sample, reward, advantage, update."""

import functools
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxrl_llm.data import Example, Formatting
from jaxrl_llm.errors import UserError, require, unknown
from jaxrl_llm.models import Policy, load_policy
from jaxrl_llm.models.loading import folder_reader
from jaxrl_llm.parts import POLICY, Model
from jaxrl_llm.responses import STORED_REWARDS
from jaxrl_llm.rewards.base import JittedFunction, Reward, Values
from jaxrl_llm.rewards.hosted import Progress
from jaxrl_llm.rollout import Sampling, sample
from jaxrl_llm.strategies.base import STRATEGY
from jaxrl_llm.train import preparation
from jaxrl_llm.train.algorithm import Algorithm
from jaxrl_llm.train.checks import check_can_score, check_models, check_sampling
from jaxrl_llm.train.gradient import Learner, Named
from jaxrl_llm.train.metrics import rollout_metrics, staleness
from jaxrl_llm.train.outposts import Outpost, make_outposts
from jaxrl_llm.train.packing import Microbatching
from jaxrl_llm.train.pool import Pool
from jaxrl_llm.train.programs import Programs
from jaxrl_llm.train.sizing import sized
from jaxrl_llm.train.state import TrainState, copy_of, lay_out, other_weights, shardings, start_model
from jaxrl_llm.train.update import update
from jaxrl_llm.transforms.terms import add_reward, with_turn_rewards
from jaxrl_llm.types import (
    IMAGES,
    OWN_REWARDS,
    SPAN_REWARDS,
    TURN_REWARDS,
    Batch,
    Images,
    Metrics,
    Origin,
    Params,
    Prompts,
    Rollout,
    Score,
)

_NOT_PURE = (
    "The host {} cannot run inside a JAX program. Call `step(state, prompts, examples)` without `jax.jit`; "
    "it jits the parts round it itself."
)


@dataclass(frozen=True, eq=False)
class Step:
    """`state, metrics = step(state, prompts)`, and its pure phases: `collect`, `pool` and `learn`. See `make_step`."""

    learner: Learner
    algorithm: Algorithm
    reward: Reward | None
    """None for an offline algorithm."""
    optimizer: optax.GradientTransformation
    sampling: Sampling
    formatting: Formatting = field(default_factory=Formatting)
    outposts: Mapping[str, Outpost] = field(default_factory=dict)
    """By name, the models that are kept apart."""

    @property
    def policy(self) -> Policy:
        return self.learner.policy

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
        given = self.sourced(skip={*(models or {}), *(inherited or {})}) | dict(models or {})
        return self.settled(jax.jit(self._init)(params, key, prompts, given, inherited or {}))

    def limited(self, cache_tokens: int | None, activation_bytes: int) -> "Step":
        """The same step with these limits on its cache and on its activations."""
        microbatching = replace(self.learner.microbatching, activation_bytes=activation_bytes)
        step = replace(
            self,
            learner=replace(self.learner, microbatching=microbatching),
            sampling=replace(self.sampling, cache_tokens=cache_tokens),
            outposts={},
        )
        return replace(step, outposts=make_outposts(step, {name: x.place for name, x in self.outposts.items()}))

    def settled(self, state: TrainState) -> TrainState:
        """From a state that is all on the trainer's mesh, one in which each model is in its place."""
        return replace(state, models=state.models | {n: x.settled(state.models[n]) for n, x in self.outposts.items()})

    def here(self, state: TrainState, visitors: Collection[str] = ()) -> TrainState:
        """Without the models that are kept apart, except for copies of the `visitors`."""
        models = {name: x for name, x in state.models.items() if name not in self.outposts}
        models |= {name: x.at_home(state.models[name]) for name, x in self.outposts.items() if name in visitors}
        return replace(state, models=models)

    def sourced(self, skip: Collection[str] = ()) -> dict[str, Params]:
        """Reads the weights of the models that have a `source`."""
        models = {name: model for name, model in self.algorithm.other_models.items() if name not in skip}
        for model in models.values():
            check_can_score(model)
        return {name: self._read_source(model) for name, model in models.items() if model.source}

    def _read_source(self, model: Model) -> Params:
        """A frozen model is rounded on the host, so that the devices never hold it in float32."""
        policy = self.learner.models[model.name]
        like = policy.abstract_params
        if model.name in self.algorithm.frozen_models and model.blend == 1:
            like = jax.tree.map(lambda x, held: x.update(dtype=held.dtype), like, jax.eval_shape(policy.narrowed, like))
        return folder_reader(policy, model.source)(like)

    def abstract_state(self, prompts: Prompts | None = None) -> TrainState:
        """The state's shapes, types and shardings, without any weights."""
        models = {name: policy.abstract_params for name, policy in self.learner.models.items()}
        key = jax.ShapeDtypeStruct((2,), jnp.uint32)
        shapes = jax.eval_shape(self._init, self.policy.abstract_params, key, prompts, models, {})
        layout = shardings(self.learner, shapes)
        layout.models.update({name: x.shardings(shapes.models[name]) for name, x in self.outposts.items()})
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes, layout
        )

    @property
    def policies(self) -> dict[str, Policy]:
        """All the models, by name."""
        copies = {name: copy_of(self.policy, model) for name, model in self.algorithm.other_models.items()}
        return {POLICY.name: self.policy, **copies, **self.learner.models}

    @property
    def references(self) -> dict[str, str]:
        """For each reward model that sees the gold: the text that shows it."""
        return {name: x.scores.reference for name, x in self.policies.items() if x.scores and x.scores.reference}

    @property
    def passes(self) -> tuple[int, int, int]:
        """The algorithm's, with the reward's models among those that are read before the updates."""
        before, trained, frozen = self.algorithm.passes
        return before + len(self.reward.models if self.reward else ()), trained, frozen

    def weights(self, state: TrainState) -> Named:
        """The whole weights of each of `policies`."""
        return {POLICY.name: state.params, **other_weights(self.learner, state)}

    def draw_key(self, state: TrainState, round: ArrayLike) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(state.key), state.draws + round)

    def collect(self, state: TrainState, prompts: Prompts, round: ArrayLike = 0) -> tuple[Rollout, Values]:
        """Gathers the responses, and runs the jitted rewards."""
        self._check_no_host_plays()
        key, prompts = self.draw_key(state, round), jax.tree.map(jnp.asarray, prompts)
        prompts = replace(prompts, images=self._seen(state.params, prompts.images))
        rollout = self.algorithm.responses(functools.partial(self._sample, state, key), prompts)
        extras = dict(rollout.extras)
        stored, rollout = extras.pop(STORED_REWARDS, {}), replace(rollout, extras=extras)
        values = self.device_values(self.reward, self.weights(state), rollout) if self.reward else stored
        return self.policy.layout.constrain((rollout, values))

    def device_values(self, reward: Reward, weights: Named, rollout: Rollout) -> Values:
        """The jitted components of a reward, but for those whose models are kept apart and not in `weights`."""
        for name in self.references.keys() - rollout.prompts.contexts.keys():
            raise UserError(f"The model '{name}' sees the gold. Prepare the examples with `contexts.reference_shown`.")
        reward = reward.reading(lambda name: name in weights or name not in self.outposts)
        return reward.device_values(rollout, preparation.Models(self.learner, weights[POLICY.name], weights))

    def pool(self, rollout: Rollout, values: Values, before: Pool | None = None) -> Pool:
        """What to train on, given the values of all the reward's components and the pool of the earlier rounds."""
        batch, refill = self.batch(rollout, values), self.algorithm.refill
        pool = Pool(rollout, values, rollout_metrics(rollout, batch, self.algorithm.strategy), jnp.int32(1))
        if refill:
            useful = (refill.selection(batch.only(rollout.origin != Origin.DATA.value)) & rollout.valid).any(axis=1)
            pool.metrics.update({"refill/rounds": jnp.int32(0), "refill/filled": jnp.float32(0)})
            pool = (before or optax.tree.zeros_like(pool)).add(pool, useful)
        return self.policy.layout.constrain(pool)

    def learn(self, state: TrainState, pool: Pool) -> tuple[TrainState, Metrics]:
        return self.finish(*self.begin(state, pool), pool.metrics)

    def begin(self, state: TrainState, pool: Pool) -> tuple[TrainState, Batch]:
        """The first half of `learn`, up to the batch that the loss will see."""
        memory = state.memory if pool.memory is None else state.memory | {STRATEGY: pool.memory}
        batch = preparation.with_read(self.batch(pool.rollout, pool.values), pool.read)
        batch = replace(batch, scalars=batch.scalars | (staleness(pool.rollout, state.step) if self.reward else {}))
        return self.prepare(replace(state, memory=memory, draws=state.draws + pool.rounds), batch)

    def batch(self, rollout: Rollout, values: Values) -> Batch:
        """The batch before any transform. Unscored samples carry no loss."""
        if self.reward:
            reward, components = self.reward.scores(values, rollout)
        else:
            components = {name: Score.of(value, rollout.valid) for name, value in values.items()}
            reward = components.pop("reward")
        outcome = self.reward.outcome(components) if self.reward else None
        if outcome and OWN_REWARDS in rollout.extras:
            given, is_given = rollout.extras[OWN_REWARDS]
            own = Score.of(given, rollout.valid)
            reward, outcome = (
                optax.tree.where(is_given, own, reward),
                optax.tree.where(is_given & ~outcome.valid, own, outcome),
            )
        batch = Batch(
            prompts=rollout.prompts,
            tokens=rollout.tokens,
            length=rollout.length,
            mask=rollout.written & (reward.valid | (rollout.origin == Origin.DATA.value))[..., None],
            reward=reward,
            rewards=components,
            outcome=outcome,
            sampler_logprobs=rollout.logprobs if self.reward else None,
            origin=rollout.origin,
            finished=rollout.finished,
            segments=rollout.turn,
            extras=rollout.extras,
            max_new_tokens=self.sampling.max_new_tokens,
        )
        batch = with_turn_rewards(batch) if TURN_REWARDS in batch.extras else batch
        return add_reward(batch, "spans", batch.extras[SPAN_REWARDS]) if SPAN_REWARDS in batch.extras else batch

    def prepare(self, state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
        """What the loss will see."""
        key = jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), _number("parts"))
        batch = replace(jax.tree.map(jnp.asarray, batch), step=state.step, key=key)
        within = {IMAGES: self._seen(state.params, batch.extras[IMAGES])} if IMAGES in batch.extras else {}
        prompts = replace(batch.prompts, images=self._seen(state.params, batch.prompts.images))
        batch = replace(batch, prompts=prompts, extras=batch.extras | within)
        models = preparation.Models(self.learner, state.params, other_weights(self.learner, state))
        batch, memory = preparation.prepare(self.algorithm, batch, state.memory, models)
        return replace(state, memory=memory), batch

    def train(self, state: TrainState, batch: Batch, known: Metrics | None = None) -> tuple[TrainState, Metrics]:
        """A step on a batch from anywhere. The parts observe the `known` metrics besides the update's."""
        return self.finish(*self.prepare(state, batch), known)

    def finish(self, state: TrainState, batch: Batch, known: Metrics | None = None) -> tuple[TrainState, Metrics]:
        """The updates on a prepared batch, and what follows them."""
        loss = self.algorithm.objective.terms_where(lambda term: not any(x.owns(term) for x in self.outposts.values()))
        state, metrics = update(self.learner, self.algorithm, self.optimizer, state, batch, loss)
        metrics = (known or {}) | batch.scalars | metrics | {"tokens/with_loss": batch.mask.sum()}
        state = replace(state, memory=preparation.observe(self.algorithm, metrics, state.memory))
        for hook in self.algorithm.hooks:
            state = hook(state, self)
        return lay_out(self.learner, state), self.policy.layout.constrain(metrics)

    def __call__(
        self, state: TrainState, prompts: Prompts, examples: Sequence[Example] | None = None
    ) -> tuple[TrainState, Metrics]:
        require(
            not self.algorithm.curriculum,
            "This algorithm's curriculum chooses the prompts. Take steps with `train.Course(step, dataset, count)`.",
        )
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, prompts)))
        require(
            not (is_traced and self.outposts), "Models that are kept apart need programs of their own. Drop `jax.jit`."
        )
        if is_traced or examples is None:
            self._check_no_host_plays()
            for name in self.reward.on_host if self.reward else ():
                raise UserError(_NOT_PURE.format(f"reward '{name}'"))
        rounds = self.algorithm.refill.rounds if self.algorithm.refill else 1
        require(
            len(prompts.length) % rounds == 0,
            f"This algorithm samples in up to {rounds} rounds, so it needs {rounds} equal batches of prompts in one.",
        )
        batches = jax.tree.map(lambda x: jnp.asarray(x).reshape(rounds, -1, *x.shape[1:]), prompts)

        def chosen(round: Any) -> Prompts:
            return jax.tree.map(lambda x: x[round], batches)

        if not is_traced:
            gathered = self._programs.gather(state, chosen, examples or (), Progress(int(state.step)))
            return self._programs.learn(state, gathered.pool)[:2]
        if rounds == 1:
            return self.learn(state, self.pool(*self.collect(state, prompts)))
        draw = jax.jit(lambda round: self.collect(state, chosen(round), round))

        def add_round(pool: Pool) -> Pool:
            rollout, values = draw(pool.rounds)
            return self.pool(rollout, values, pool)

        empty = optax.tree.zeros_like(jax.eval_shape(lambda round: self.pool(*draw(round)), jnp.int32(0)))
        pool = jax.lax.while_loop(lambda pool: pool.wants_more(rounds), add_round, empty)
        return self.learn(state, pool)

    def _seen(self, params: Params, images: Images | None) -> Images | None:
        """What a frozen tower makes of an image serves the whole step: the sampler, each update and each copy."""
        return images if self.policy.tower and self.policy.tower.trained else self.policy.see(params, images)

    def _check_no_host_plays(self) -> None:
        require(
            not self.algorithm.plays_on_host, _NOT_PURE.format("strategy" if self.algorithm.strategy else "environment")
        )

    def _sample(
        self, state: TrainState, key: Array, prompts: Prompts, model: Model, count: int | None, greedy: bool
    ) -> Rollout:
        sampling = replace(self.sampling, group_size=(count or self.sampling.group_size) + greedy)
        if model == POLICY:
            return sample(
                self.policy, state.params, prompts, key, sampling, None, state.step, greedy, self.algorithm.episodes
            )
        params, key = other_weights(self.learner, state)[model.name], jax.random.fold_in(key, _number(model.name))
        shown = prompts.shown_to(model.name)
        if shown.images and model.name in self.learner.models:
            shown = replace(shown, images=replace(shown.images, features=None))
        found = sample(self.learner.policy_of(model.name, params), params, shown, key, sampling)
        return replace(found, prompts=prompts, origin=jnp.full_like(found.origin, Origin.OTHER_MODEL.value))

    def _init(self, params: Params, key: Array, prompts: Prompts | None, given: Named, inherited: Named) -> TrainState:
        policy, algorithm, zero = self.policy, self.algorithm, jnp.zeros((), jnp.int32)
        for name in {*given, *inherited} - algorithm.other_models.keys():
            raise unknown("model", name, algorithm.other_models)
        params = jax.tree.map(lambda x, like: jnp.array(x, like.dtype), params, policy.abstract_params)
        models = {
            name: start_model(self, name, params, given.get(name), inherited.get(name))
            for name in algorithm.other_models
        }
        prompts = prompts and replace(prompts, images=self._seen(params, prompts.images))
        memory = {transform.name: transform.init(prompts) for transform in algorithm.pipeline if transform.init}
        if algorithm.strategy and (room := algorithm.strategy.room(prompts, self.sampling)):
            memory[STRATEGY] = jnp.zeros(room, jnp.uint8)
        opt_state: Any = self.optimizer.init(policy.split(params)[0]) if algorithm.objective.uses_policy else None
        return lay_out(
            self.learner, TrainState(zero, zero, jax.random.key_data(key), params, opt_state, models, memory)
        )

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self)

    @functools.cached_property
    def run_programs(self) -> Programs:
        """Those of a managed run, which donate the state. What is compiled ahead through them serves its steps."""
        return Programs(self, donate=True)


def _number(name: str) -> int:
    """To fold into a key. It is larger than any prompt's row, which the sampler folds in."""
    return zlib.crc32(name.encode()) % 2**30 + 2**30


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
    """A training step: `state = step.init(params, key)`, then `state, metrics = jax.jit(step)(state, prompts)`.

    With jitted rewards the step is pure. It is then one XLA program, and runs under `lax.scan` and `jax.vmap`. With a
    host reward call `step(state, prompts, examples)` unjitted, where `examples` is what `prompts.ids` index.

    What `sampling` and `microbatching` leave open is chosen from the model and the devices' memory.

    Args:
        reward: an offline algorithm does not use it, nor `sampling`.
        models: by name, those of the algorithm's and the reward's other models that are neither copies of the policy
            nor loaded from their `source`.
        formatting: the one that the prompts were encoded with, for those that a strategy makes.
        places: by name, a mesh of its own or "host" for a model that is kept apart. The step is then not pure.
    """
    sampling = sampling or Sampling()
    check_sampling(algorithm, sampling)
    scorer = Reward.of(reward) if reward and algorithm.samples else None
    algorithm, models = algorithm.holding(*scorer.models if scorer else ()), dict(models or {})
    for name, model in algorithm.other_models.items():
        if model.source and name not in models:
            heads: dict[str, Any] = dict(value_head=model.value_head, scores=model.scores)
            models[name] = replace(
                load_policy(model.source, policy.dtype, policy.mesh, **heads), backend=policy.backend
            )
        elif name in models and models[name].mesh.devices.ravel().tolist() == policy.mesh.devices.ravel().tolist():
            models[name] = models[name] if models[name].mesh == policy.mesh else models[name].on(policy.mesh)
    check_models(algorithm, policy, models)
    require(reward is not None or not algorithm.samples, "This algorithm samples, so it needs a reward. Give one.")
    temperature = sampling.temperature if algorithm.samples else 1.0
    actors = algorithm.strategy.actors if algorithm.strategy else {}
    learner = Learner(policy, temperature, microbatching or Microbatching(), models, actors)
    step = Step(learner, algorithm, scorer, optimizer, sampling, formatting or Formatting())
    return sized(replace(step, outposts=make_outposts(step, places or {})))
