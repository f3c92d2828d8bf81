"""The training loop: steps, with logs, evaluations and checkpoints between them."""

import collections
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl_llm.checkpoints import CheckpointStore, RunDirectory
from jaxrl_llm.data import Dataset
from jaxrl_llm.errors import require
from jaxrl_llm.evaluate import Evaluation
from jaxrl_llm.parallel import hosts
from jaxrl_llm.train import speed
from jaxrl_llm.train.course import Course
from jaxrl_llm.train.feeding import Feed
from jaxrl_llm.train.health import Health
from jaxrl_llm.train.interrupts import stop_requests
from jaxrl_llm.train.programs import Programs, timed
from jaxrl_llm.train.records import Records
from jaxrl_llm.train.saving import Saver
from jaxrl_llm.train.state import TrainState
from jaxrl_llm.train.step import Step
from jaxrl_llm.types import Params, Prompts


@dataclass(frozen=True)
class Schedule:
    steps: int
    prompts_per_step: int
    shuffle_seed: int | None = None
    """None takes the prompts in order."""
    bundle: int = 1
    staleness: int = 0
    """How many steps the sampler runs ahead of the trainer."""
    checkpoint_every: int = 0
    """There is always a checkpoint at the end; with 0 there is no other."""
    keep_checkpoints: int = 2
    eval_every: int = 0
    sample_groups: int = 1
    """How many groups of each step go into samples.jsonl."""
    profile: bool = False
    """Whether to trace a step: the second of this process, since the first compiles."""
    stage: int | None = None
    """In a run of several stages: this one's number, the run's steps before it, and the step after which it ends."""
    start: int = 0
    end: int | None = None

    @property
    def last(self) -> int:
        return min(self.steps, self.end or self.steps)

    def __post_init__(self) -> None:
        lowest = dict(
            steps=1,
            prompts_per_step=1,
            checkpoint_every=0,
            keep_checkpoints=1,
            eval_every=0,
            staleness=0,
            sample_groups=1,
        )
        for name, bound in lowest.items():
            require(getattr(self, name) >= bound, f"{name} must be at least {bound}, but it is {getattr(self, name)}.")


class Watcher:
    """Is told how a run goes. This one does nothing about it."""

    def started(self, loop: "Loop", step: int) -> None: ...

    def stepped(self, metrics: dict[str, Any]) -> None: ...

    def evaluated(self, step: int, evaluation: Evaluation) -> None: ...

    def finished(self, step: int) -> None: ...


@dataclass
class Loop:
    step: Step
    dataset: Dataset
    schedule: Schedule
    directory: RunDirectory
    evaluator: Callable[[TrainState], Evaluation] | None = None
    watcher: Watcher = field(default_factory=Watcher)
    inherited: tuple[str, ...] = ()
    """The models that go on from the stage before."""
    sampler_mesh: Mesh | None = None
    """If the sampler has devices of its own."""
    is_over: bool = field(default=False, init=False)
    """Whether the run has finished or was asked to stop, so that no later stage is to follow."""

    def __post_init__(self) -> None:
        schedule = self.schedule
        self.course = Course(self.step, self.dataset, schedule.prompts_per_step, schedule.shuffle_seed, schedule.bundle)
        self._feed = Feed(self.step, self.course, schedule.staleness, self.sampler_mesh)

    def run(self, initial_state: Callable[[Params | None, dict[str, Params]], TrainState]) -> TrainState | None:
        """Trains from the latest checkpoint; None if that belongs to a later stage. The caller holds the lock.

        `initial_state` is called if the stage has not begun, with the weights that the one before left, if any: the
        policy's, and those of the `inherited` models.
        """
        schedule, programs = self.schedule, self.step.run_programs
        health = Health(self.step.sampling.max_new_tokens, self.step.algorithm)
        with CheckpointStore(self.directory.checkpoints, schedule.keep_checkpoints) as store:
            saver, first = Saver(self.step, self.directory, store), store.latest or 0
            if first > (schedule.end or first):
                return None
            state = self._resume(saver, first) if first > schedule.start else self._begin(saver, first, initial_state)
            done = first
            self.watcher.started(self, done)
            with (
                contextlib.closing(Records(self.directory, done)) as records,
                stop_requests() as stop,
                self._feed.running(),
            ):
                try:
                    self._evaluate_if_due(state, done, records)
                    stops = self._check_in(stop)
                    while done < schedule.last and not stops:
                        with self._trace(done == min(first + 1, schedule.last - 1)):
                            state, metrics = self._take_step(programs, state, done + 1, records)
                        done += 1
                        self.watcher.stepped(metrics)
                        health.observe(metrics)
                        if schedule.checkpoint_every and done % schedule.checkpoint_every == 0:
                            saver.save(done, state)
                        if not (stops := self._check_in(stop)) and self._evaluate_if_due(state, done, records):
                            stops = self._check_in(stop)
                except BaseException as error:
                    # Finished steps are kept, unless their state was donated, or another host would not join in.
                    is_whole = not any(x.is_deleted() for x in jax.tree.leaves(state))
                    if is_whole and hosts.all_know(error):
                        done = schedule.start + int(hosts.fetch(state.step))
                        if done > (store.latest or 0):
                            saver.save(done, state)
                    raise
                if done > (store.latest or 0):
                    saver.save(done, state)
        self.is_over = stops or done >= schedule.steps
        if self.is_over:
            self.watcher.finished(done)
        with hosts.together("writing the logs"):
            self.directory.sync()
        saver.prune()
        return state

    def prompts(self, draw: int) -> Prompts:
        schedule = self.schedule
        return self.dataset.batch(
            self.dataset.indices(draw, schedule.prompts_per_step, schedule.shuffle_seed, schedule.bundle)
        )

    def _resume(self, saver: Saver, first: int) -> TrainState:
        """The state in this stage's checkpoint of step `first`."""
        like = self._feed.abstract(self.course.abstract_state())
        if first < self.schedule.last:  # Or else no checkpoint will follow.
            saver.freeze_stored(first, like.models)
        return saver.restore(first, like)

    def _begin(
        self, saver: Saver, first: int, initial_state: Callable[[Params | None, dict[str, Params]], TrainState]
    ) -> TrainState:
        """The stage's first state, after `first` steps of earlier stages."""
        models = replace(self.step, outposts={}).abstract_state(self.prompts(0)).models if self.inherited else {}
        like = {name: models[name] for name in self.inherited}
        saver.freeze_stored(first, like)
        inherited = {name: saver.restore_model(first, name, model.params) for name, model in like.items()}
        state = initial_state(saver.restore_params(first) if first else None, inherited)
        del inherited
        saver.freeze_new(first, state)
        return self._feed.start(self.course.start(state))

    def _check_in(self, stop: threading.Event) -> bool:
        """Uploads the logs now and then, and says whether any host has been asked to stop."""
        with hosts.together("writing the logs"):
            self.directory.sync(if_due=True)
        return any(hosts.exchange(stop.is_set(), "finishing a step"))

    def _take_step(
        self, programs: Programs, state: TrainState, number: int, records: Records
    ) -> tuple[TrainState, dict[str, Any]]:
        step, schedule, feed, times = self.step, self.schedule, self._feed, collections.defaultdict[str, float](float)
        rate = speed.matmul_rate(step.policy)
        with timed(times, "step"):
            gathered = feed.take(state, number - 1, schedule.last, schedule.steps)
            with timed(times, "update"):
                state, learned, advantages = programs.learn(state, gathered.pool)
            first = programs.first_round(gathered, advantages)
            records.samples(number, first, step.policy.tokenizer, gathered.examples, schedule.sample_groups)
            state, own = self.course.observe(feed.advanced(state, gathered), lambda: programs.results(gathered))
        seconds = times["time/step_s"]
        metrics: dict[str, Any] = (
            {"step": number} | {name: x.item() for name, x in learned.items()} | own | gathered.metrics | times
        )
        metrics |= {
            "time/tokens_per_s": metrics["tokens/sampled" if step.reward else "tokens/with_loss"] / seconds,
            "time/mfu": speed.model_flops(step, metrics) / seconds / rate,
            "compilations": speed.compilations.count,
        }
        if schedule.stage is not None:
            metrics["stage"] = schedule.stage
        records.metrics(metrics)
        return state, metrics

    def _evaluate_if_due(self, state: TrainState, done: int, records: Records) -> bool:
        every = self.schedule.eval_every
        is_due = every > 0 and (done % every == 0 or done == self.schedule.last)
        if self.evaluator is None or not is_due or done in records.evaluated:
            return False
        evaluation = self.evaluator(state)
        records.evaluation({"step": done, **evaluation.summary()})
        self.watcher.evaluated(done, evaluation)
        return True

    def _trace(self, is_due: bool) -> contextlib.AbstractContextManager:
        if not (self.schedule.profile and is_due and hosts.is_leader()):
            return contextlib.nullcontext()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        return jax.profiler.trace(self.directory.profile, profiler_options=options)
