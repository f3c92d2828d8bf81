"""A sampler that runs ahead of the trainer."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.parallel import dispatch_lock, hosts
from jaxrl_llm.rewards.hosted import Progress
from jaxrl_llm.runtime.collectors import LANES, Carry, Collected, Collector, Request
from jaxrl_llm.runtime.sampler_weights import SamplerWeights
from jaxrl_llm.runtime.timing import IdleTime, Times
from jaxrl_llm.strategies.base import STRATEGY


class _InFlight(NamedTuple):
    member: dispatch_lock.Member
    result: futures.Future[Collected]


class Ahead(Collector):
    """Step n trains on what the weights of step n - `staleness` have sampled, however long each side takes.

    So `staleness + 1` batches are in flight, each in a thread. The steps take turns in as many lanes. A lane has every
    (staleness + 1)th draw of prompts and its own memory for a strategy. The carry says where each lane stands, the
    next one first. A lane moves on only when its batch is trained on, so one that is lost in a crash is drawn again.

    Args:
        meshes: the trainer's and the sampler's, which may be the same.
        last_step: the step after which no batch is needed.
    """

    def __init__(
        self, inner: Collector, copy: SamplerWeights, staleness: int, meshes: tuple[Mesh, Mesh], last_step: int
    ) -> None:
        self._inner = inner
        self._copy = copy
        self._lanes = staleness + 1
        self._trainer_mesh, self._sampler_mesh = meshes
        self._last_step = last_step
        self._in_flight = collections.deque[_InFlight]()
        self._threads: list[threading.Thread] = []
        self._idle = IdleTime()

    def initial_carry(self, memory: Mapping[str, Any]) -> Carry:
        lanes: dict[str, np.ndarray] = {"draws": np.arange(self._lanes, dtype=np.int32)}
        if STRATEGY in memory:
            lanes[STRATEGY] = np.zeros((self._lanes, *memory[STRATEGY].shape), np.uint8)
        return {LANES: lanes}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Batches that are still in flight at the end are dropped, each when its present wait is over."""
        self._order = dispatch_lock.order_for(self._trainer_mesh)
        error = None
        try:
            with self._order.joined(self._order.trainer):
                try:
                    yield
                finally:
                    self._order.end()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._in_flight.clear()
            if hosts.all_know(error) and not isinstance(error, KeyboardInterrupt):
                for thread in self._threads:
                    thread.join()

    def __call__(self, request: Request) -> Collected:
        """The oldest batch in flight. The request's weights start new ones in the lanes that are free."""
        times = Times()
        free_lanes = range(len(self._in_flight), min(self._lanes, self._last_step - request.progress.global_step))
        with times.of("transfer"):
            weights = self._copy(request.weights) if free_lanes else {}
        for lane in free_lanes:
            self._in_flight.append(self._started(self._for_lane(request._replace(weights=weights), lane)))
        oldest = self._in_flight.popleft()
        with times.of("trainer_idle"), self._order.awaiting(oldest.member):
            collected = oldest.result.result()
        metrics = collected.metrics | times | {"time/sampler_idle_s": self._idle.take()}
        carry = {**collected.carry, LANES: self._moved_on(request.carry[LANES], collected)}
        return collected._replace(metrics=metrics, carry=carry)

    def _for_lane(self, request: Request, lane: int) -> Request:
        carry = {name: column[lane] for name, column in request.carry[LANES].items()}
        progress = Progress(request.progress.global_step + lane, request.progress.max_steps)
        return request._replace(draw=int(carry.pop("draws")), carry=carry, progress=progress, stride=self._lanes)

    def _moved_on(self, lanes: Carry, collected: Collected) -> Carry:
        """The first lane takes up where its batch left off, and goes to the back."""
        after = {"draws": lanes["draws"][0] + self._lanes * collected.scored.rounds, **collected.carry}
        return {name: np.stack([*column[1:], after[name]]).astype(column.dtype) for name, column in lanes.items()}

    def _started(self, request: Request) -> _InFlight:
        order = self._order
        batch = _InFlight(order.add(self._sampler_mesh), futures.Future())

        def collect() -> None:
            with contextlib.suppress(dispatch_lock.Ended), self._idle.busy(), order.joined(batch.member):
                try:
                    batch.result.set_result(self._inner(request))
                except dispatch_lock.Ended:
                    raise
                except BaseException as error:
                    if not hosts.all_know(error):  # The other hosts would wait for this thread for ever.
                        hosts.leave(error)
                    batch.result.set_exception(error)

        thread = threading.Thread(target=collect, name=f"sampler_{request.progress.global_step}", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return batch
