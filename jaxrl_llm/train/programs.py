"""A step as separate programs, with the host's work between them."""

import collections
import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.curricula import Results
from jaxrl_llm.data import Example
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.base import Values
from jaxrl_llm.rewards.hosted import Progress
from jaxrl_llm.strategies.base import STRATEGY
from jaxrl_llm.strategies.directing import Director, numbered
from jaxrl_llm.train.metrics import own_samples
from jaxrl_llm.train.outposts import joined_metrics
from jaxrl_llm.train.pool import Pool
from jaxrl_llm.train.state import TrainState, lay_out
from jaxrl_llm.types import Batch, Metrics, Prompts, Rollout, Score

if TYPE_CHECKING:
    from jaxrl_llm.train.step import Step


class Gathered(NamedTuple):
    """On the host."""

    pool: Pool
    rounds: list[tuple[Rollout, Values]]
    """All that was sampled, before any refilling filtered it."""
    examples: Sequence[Example]
    metrics: dict[str, float]
    """Times, and what the reward logged."""


class FirstRound(NamedTuple):
    """On the host."""

    rollout: Rollout
    reward: Score
    advantages: np.ndarray | None
    """`[B,G,T]`: 0 for a token without loss, and NaN for a group that refilling dropped."""


class Learned(NamedTuple):
    state: TrainState
    metrics: Metrics
    advantages: Any
    """The pool's, as the loss saw them; None if there are none."""


class Programs:
    """A host reward fits between these, and if it fails the state has not been donated yet. Threads may share them."""

    def __init__(self, step: "Step", donate: bool = False) -> None:
        self._step, donated = step, (0,) if donate else ()
        self._collect, self._pool = jax.jit(step.collect), jax.jit(step.pool)
        self._learn = jax.jit(functools.partial(_learn, step), donate_argnums=donated)
        self._begin = jax.jit(functools.partial(_begin, step), donate_argnums=donated)
        self._finish = jax.jit(functools.partial(_finish, step), donate_argnums=donated)
        self._total = jax.jit(lambda rollout, values: step.batch(rollout, values).reward)
        self._results = jax.jit(functools.partial(_results, step))
        if (algorithm := step.algorithm).plays_on_host:
            assert step.reward
            self._director = Director(
                step.policies, algorithm.strategy, algorithm.episodes, step.sampling, step.reward, step.formatting
            )
            self._values = jax.jit(functools.partial(step.device_values, step.reward))

    def gather(
        self,
        state: TrainState,
        prompts: Callable[[int], Prompts],
        examples: Sequence[Example],
        progress: Progress | None = None,
        stride: int = 1,
    ) -> Gathered:
        """Samples and scores `prompts(0)`, `prompts(stride)` and so on, until the pool is full."""
        step, refill, pool = self._step, self._step.algorithm.refill, None
        progress, here = replace(progress or Progress(), policy=(step.policy, state.params)), step.here(state)
        times, rounds = collections.defaultdict[str, float](float), list[tuple[Rollout, Values]]()
        counters, memory = hosts.fetch(
            (dict(step=here.step, draws=here.draws, key=here.key), here.memory.get(STRATEGY))
        )
        here, played = replace(here, **counters), 0

        def scored(values: Values, rollout: Rollout, rows: Sequence[Example]) -> Values:
            with timed(times, "reward"):
                for outpost in step.outposts.values():
                    values = values | outpost.values(state, rollout)
                return (
                    step.reward.all_values(values, rollout, step.policy.tokenizer, rows, progress)
                    if step.reward
                    else values
                )

        def score(rollout: Rollout, rows: Sequence[Example]) -> Values:
            return scored(self._values(step.weights(here), rollout), numbered(rollout), rows)

        for draw in range(0, stride * (refill.rounds if refill else 1), stride):
            with timed(times, "sample"):
                if step.algorithm.plays_on_host:
                    rollout, values, memory, count = self._director(
                        step.weights(here),
                        prompts(draw),
                        examples,
                        step.draw_key(here, draw),
                        score,
                        int(here.step),
                        memory,
                    )
                    played += count
                else:
                    rollout, values = hosts.awaited(self._collect(here, prompts(draw), draw))
                    values = scored(values, rollout, examples)
            rounds.append((rollout, values))
            if refill and pool is None:  # So that the first round is the same program as the later ones.
                pool = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._pool.eval_shape(rollout, values))
            pool = hosts.awaited(self._pool(rollout, values, pool))
            if pool.filled.all():
                break
        assert pool is not None
        if step.algorithm.strategy:
            pool.metrics["tokens/sampled"] = np.int32(played)
        times["time/sample_s"] -= times["time/reward_s"]
        pool = self._with_read(state, pool._replace(memory=memory), early=True)
        return Gathered(pool, rounds, examples, progress.metrics | times)

    def trace_sampler(self, state: TrainState, prompts: Prompts) -> jax.stages.Traced:
        """The jitted sampler as `gather` calls it, for an abstract state and prompts on the host."""
        counters: Any = _unplaced(dict(step=state.step, draws=state.draws, key=state.key))
        return self._collect.trace(replace(self._step.here(state), **counters), prompts, 0)

    def trace_update(self, state: TrainState, prompts: Prompts) -> jax.stages.Traced:
        """The update as `learn` calls it, for an abstract state and the usual batch from `prompts`."""
        step, here = self._step, self._step.here(state)
        if step.algorithm.plays_on_host:
            rollout, values = self._director.tables([[]] * len(prompts.length), prompts, step.sampling.group_size, 0)
        else:
            rollout, values = _unplaced(self.trace_sampler(state, prompts).out_info)
            if step.reward:
                values = dict.fromkeys(step.reward.names, np.zeros(rollout.length.shape, np.float32))
        pool = _unplaced(self._pool.eval_shape(rollout, values, None))
        for outpost in filter(lambda x: x.reads, step.outposts.values()):
            found = jax.eval_shape(outpost.read_from, outpost.policy.abstract_params, {}, pool)
            pool = pool._replace(read={**pool.read, **_unplaced(found)})
        return self._learn.trace(here, pool._replace(memory=_unplaced(state.memory.get(STRATEGY))))

    def first_round(self, gathered: Gathered, advantages: Any) -> FirstRound:
        rollout, kept = gathered.rounds[0][0], gathered.pool.rollout
        if advantages is not None:
            advantages = advantages[: len(rollout.length)]
        if advantages is not None and self._step.algorithm.refill:
            places = {
                (int(n), x.tobytes()): row for row, (n, x) in enumerate(zip(kept.prompts.ids, kept.tokens, strict=True))
            }
            rows = [
                places.get((int(n), x.tobytes()), -1) for n, x in zip(rollout.prompts.ids, rollout.tokens, strict=True)
            ]
            advantages = np.concatenate([advantages, np.full_like(advantages[:1], np.nan)])[rows]
        return FirstRound(rollout, jax.device_get(self._total(*gathered.rounds[0])), advantages)

    def results(self, gathered: Gathered) -> Results:
        """Of all rounds, for a curriculum."""
        rounds = hosts.fetch([self._results(*round) for round in gathered.rounds])
        rows, rewards, outcomes = map(np.concatenate, zip(*rounds, strict=True))
        scored = ~np.isnan(rewards).all(axis=1)
        return Results(rows[scored], rewards[scored], outcomes[scored])

    def learn(self, state: TrainState, pool: Pool) -> Learned:
        """A model on another mesh learns at the same time as the policy, and an offloaded one after it."""
        pool, outposts = self._with_read(state, pool, early=False), self._step.outposts
        learners = {name: x for name, x in outposts.items() if x.loss}
        if not learners:
            here, *found_here = self._learn(self._step.here(state), pool)
            return Learned(replace(here, models=state.models | here.models), *hosts.awaited(found_here))
        here, batch = self._begin(self._step.here(state), pool)
        batch = hosts.awaited(batch)
        found = {name: x.train(state, batch) for name, x in learners.items() if not x.is_offloaded}
        here, metrics = self._finish(here, batch, pool.metrics)
        metrics, models = hosts.awaited(metrics), state.models | here.models
        found |= {name: x.train(replace(here, models=models), batch) for name, x in learners.items() if x.is_offloaded}
        metrics = joined_metrics(metrics, *hosts.awaited([own for _, own in found.values()]))
        state = replace(here, models=models | {name: own for name, (own, _) in found.items()})
        return Learned(state, metrics, None if batch.advantages is None else np.where(batch.mask, batch.advantages, 0))

    def _with_read(self, state: TrainState, pool: Pool, early: bool) -> Pool:
        """A frozen model on its own mesh is read as soon as the pool is full, and any other just before the update."""
        found = [
            x.read(state, pool) for x in self._step.outposts.values() if (x.model.trained or x.is_offloaded) != early
        ]
        return pool._replace(read=functools.reduce(operator.or_, hosts.awaited(found), pool.read)) if found else pool


@contextlib.contextmanager
def timed(times: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    with jax.profiler.TraceAnnotation(name):
        yield
    times[f"time/{name}_s"] += time.perf_counter() - start


def _unplaced(tree: Any) -> Any:
    """Descriptions of arrays that come from the host."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _learn(step: "Step", state: TrainState, pool: Pool) -> Learned:
    state, batch = step.begin(state, pool)
    advantages = None if batch.advantages is None else jnp.where(batch.mask, batch.advantages, 0)
    return Learned(*step.finish(state, batch, pool.metrics), step.policy.layout.constrain(advantages))


def _begin(step: "Step", state: TrainState, pool: Pool) -> tuple[TrainState, Batch]:
    state, batch = step.begin(state, pool)
    batch = replace(batch, key=jax.random.key_data(batch.need("key")))
    return lay_out(step.learner, state), step.policy.layout.constrain(batch)


def _finish(step: "Step", state: TrainState, batch: Batch, known: Metrics) -> tuple[TrainState, Metrics]:
    return step.finish(state, replace(batch, key=jax.random.wrap_key_data(batch.need("key"))), known)


def _results(step: "Step", rollout: Rollout, values: Values) -> tuple[Any, ...]:
    batch = step.batch(rollout, values).only(own_samples(rollout, step.algorithm.strategy))
    scores = batch.need("reward"), batch.outcome or batch.need("reward")
    found = (jnp.where(scores[0].valid & x.valid, x.value, jnp.nan) for x in scores)
    return step.policy.layout.constrain((rollout.prompts.ids, *found))
