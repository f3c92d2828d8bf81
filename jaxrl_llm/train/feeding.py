"""Keeping the trainer supplied with scored groups: one batch after another, or several ahead of it."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.parallel import hosts, turns
from jaxrl_llm.rewards.hosted import Progress
from jaxrl_llm.strategies.base import STRATEGY
from jaxrl_llm.train.course import Course
from jaxrl_llm.train.examining import replicated
from jaxrl_llm.train.programs import Gathered, timed
from jaxrl_llm.train.snapshots import Snapshots
from jaxrl_llm.train.state import TrainState
from jaxrl_llm.train.step import Step

LANES = "lanes"
"""The key in `TrainState.memory` of what each of the coming steps starts from, if there is any staleness."""


class Feed:
    """Step n trains on what the weights of step n - `staleness` have sampled, however long each side takes.

    So staleness + 1 batches are under way, each in a thread. They form as many lanes, which take turns. A lane has
    every (staleness + 1)th draw of prompts and its own memory for the strategy, and moves on only when its batch has
    been trained on. A batch that is lost with the process is therefore drawn again.

    Args:
        mesh: the sampler's, if it has one of its own.
    """

    def __init__(self, step: Step, course: Course, staleness: int = 0, mesh: Mesh | None = None) -> None:
        staleness, mesh = (staleness, mesh) if step.algorithm.samples else (0, None)
        self._step, self._course, self._lanes = step, course, staleness + 1
        self._snapshots = Snapshots(step, mesh) if staleness or mesh else None
        self._sampler = self._snapshots.step if self._snapshots else step
        self._programs = self._sampler.run_programs
        self._queue, self._threads = collections.deque[futures.Future[Gathered]](), list[threading.Thread]()
        self._idleness, self._started = _Idleness(), 0

    def abstract(self, state: TrainState) -> TrainState:
        """An abstract state with room for the lanes."""
        sharding = self._step.policy.layout.sharding()
        return self._with_lanes(
            state, lambda own: jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), own)
        )

    def start(self, state: TrainState) -> TrainState:
        return self._with_lanes(state, lambda own: replicated(self._step.policy, own))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Batches that are still under way at the end are dropped, each when its present wait is over."""
        if self._lanes == 1:
            yield
            return
        self._turns, error = turns.Turns(hosts.patience()), None
        with self._turns.joined("trainer", self._step.policy.mesh):
            try:
                yield
            except BaseException as found:
                error = found
                raise
            finally:
                self._turns.end()
                if hosts.all_know(error) and not isinstance(error, KeyboardInterrupt):
                    for thread in self._threads:
                        thread.join()
                self._queue.clear()

    def take(self, state: TrainState, done: int, last: int, steps: int) -> Gathered:
        """The batch for the step after `done`. Later ones are started from `state`, up to that for step `last`."""
        times, lessons, starts = (
            collections.defaultdict[str, float](float),
            self._course.lessons(state),
            self._next(state),
        )
        places = range(len(self._queue), min(self._lanes, last - done))
        with timed(times, "transfer"):
            seen = self._snapshots(state) if self._snapshots and places else state

        def gather(place: int) -> Gathered:
            draw, memory = int(starts["draws"][place]), {key: starts[key][place] for key in starts.keys() & {STRATEGY}}
            own = replace(seen, draws=starts["draws"][place], memory=memory) if self._snapshots else seen
            with self._idleness.paused():
                return self._programs.gather(
                    own,
                    lambda n: lessons.prompts(draw + n),
                    lessons.examples,
                    Progress(done + place, steps),
                    self._lanes,
                )

        if self._lanes == 1:
            gathered = gather(0)
            return gathered._replace(metrics=gathered.metrics | (times if self._snapshots else {}))
        self._queue += [self._in_thread(lambda place=place: gather(place)) for place in places]  # type: ignore[misc]
        with timed(times, "trainer_idle"), turns.waiting():
            gathered = self._queue.popleft().result()
        return gathered._replace(metrics=gathered.metrics | times | {"time/sampler_idle_s": self._idleness.taken()})

    def advanced(self, state: TrainState, gathered: Gathered) -> TrainState:
        """After the update on `gathered`: its lane moves on, and goes to the back."""
        if self._lanes == 1:
            return state
        starts, pool = self._next(state), gathered.pool
        own = {"draws": starts["draws"][0] + self._lanes * pool.rounds, STRATEGY: pool.memory}
        starts = {key: np.stack([*x[1:], own[key]]).astype(x.dtype) for key, x in starts.items()}
        return replace(state, memory=state.memory | {LANES: replicated(self._step.policy, starts)})

    def _next(self, state: TrainState) -> dict[str, Any]:
        """For each of the coming steps its first draw, and any memory of the strategy's."""
        if self._lanes > 1:
            return jax.tree.map(np.array, hosts.fetch(state.memory[LANES]))
        own = {"draws": state.draws} | {key: state.memory[key] for key in state.memory.keys() & {STRATEGY}}
        return jax.tree.map(lambda x: np.array(x)[None], hosts.fetch(own))

    def _with_lanes(self, state: TrainState, place: Callable[[Any], Any]) -> TrainState:
        own: dict[str, Any] = {"draws": np.arange(self._lanes, dtype=np.int32)}
        if STRATEGY in state.memory:
            own[STRATEGY] = np.zeros((self._lanes, *state.memory[STRATEGY].shape), np.uint8)
        return replace(state, memory=state.memory | {LANES: place(own)}) if self._lanes > 1 else state

    def _in_thread(self, gather: Callable[[], Gathered]) -> futures.Future[Gathered]:
        future, name = futures.Future[Gathered](), f"sampler_{self._started % self._lanes}"

        def run() -> None:
            try:
                with self._turns.joined(name, self._sampler.policy.mesh):
                    found = gather()
                future.set_result(found)
            except turns.Ended:
                future.cancel()
            except BaseException as error:
                if not hosts.all_know(error):  # The other hosts would wait for this thread, and the trainer for them.
                    hosts.leave(error)
                future.set_exception(error)

        thread = threading.Thread(target=run, name=name, daemon=True)
        self._started, self._threads = self._started + 1, [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return future


class _Idleness:
    """Counts the time in which no batch is being sampled or scored."""

    def __init__(self) -> None:
        self._lock, self._busy, self._seconds, self._since = threading.Lock(), 0, 0.0, None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def taken(self) -> float:
        """Since the last call."""
        self._count(0)
        with self._lock:
            seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._seconds += now - (self._since or now) if not self._busy else 0.0
            self._busy, self._since = self._busy + change, now  # type: ignore[assignment]
