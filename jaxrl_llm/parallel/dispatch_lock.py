"""The order in which the trainer's thread and the sampler's threads start programs on the devices.

Two programs with collectives hang if their devices start them in different orders. So a thread starts programs only
while it has the turn. With one host that is a lock, which threads take as they come. Several hosts must all have the
same order, so there the turn goes round by a fixed schedule, which needs no messages.

A thread marks where it can spare the turn with `waiting` and `computing`. In a synchronous run, which has one
thread, these do nothing.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
from jax.sharding import Mesh


class Ended(BaseException):
    """Raised in a sampler's thread that asks for the turn after the run has ended."""


@dataclass(eq=False)
class Member:
    """A thread that starts programs on `mesh`."""

    mesh: Mesh
    has_turn: bool = False
    is_done: bool = False
    is_in_slow_wait: bool = False
    go: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class DispatchLock:
    """For one host. A thread also keeps its mesh until its programs are done, so that their memory does not add up."""

    def __init__(self, trainer_mesh: Mesh) -> None:
        self.trainer = Member(trainer_mesh)
        self._has_ended = False
        self._dispatch = threading.Lock()
        self._meshes = {trainer_mesh: threading.Lock()}

    def add(self, mesh: Mesh) -> Member:
        """For the trainer: makes room for a thread that it is about to start."""
        self._meshes.setdefault(mesh, threading.Lock())
        return Member(mesh)

    @contextlib.contextmanager
    def joined(self, member: Member) -> Iterator[None]:
        """Round all that a thread does."""
        _current.order, _current.member = self, member
        try:
            self.take(member)
            yield
        finally:
            member.is_done = True
            self.give(member)
            vars(_current).clear()

    def end(self) -> None:
        """For the trainer. Each of the other threads gets `Ended` when it next asks for the turn."""
        self._has_ended = True

    def take(self, member: Member) -> None:
        if not member.has_turn:
            self._meshes[member.mesh].acquire()
            self._dispatch.acquire()
            member.has_turn = True
        if self._has_ended:
            raise Ended

    def give(self, member: Member, is_slow: bool = False) -> None:
        if member.has_turn:
            member.has_turn = False
            self._dispatch.release()
            self._meshes[member.mesh].release()

    @contextlib.contextmanager
    def computing(self, member: Member, is_update: bool) -> Iterator[None]:
        self._dispatch.release()
        try:
            yield
        finally:
            self._dispatch.acquire()
        self.take(member)

    def awaiting(self, sampler: Member) -> contextlib.AbstractContextManager:
        """For the trainer, round its wait for the result of a sampler's thread."""
        return waiting()


class FixedSchedule(DispatchLock):
    """For several hosts. The trainer lends the turn to the samplers' threads, oldest first, at two points of a step.

    1. While it waits for a batch, round after round until that batch is done.
    2. If the sampler has its own mesh, after it has started the update: until the next batch needs only its rewards.

    A thread hands the turn back at each wait. One in a slow wait, as for a reward, is passed over until its batch is
    due. All of this depends on the program alone, and never on how long anything takes.
    """

    def __init__(self, trainer_mesh: Mesh) -> None:
        super().__init__(trainer_mesh)
        self._samplers: list[Member] = []
        self._due: Member | None = None

    def add(self, mesh: Mesh) -> Member:
        self._samplers.append(Member(mesh))
        return self._samplers[-1]

    def end(self) -> None:
        super().end()
        for sampler in self._samplers:
            sampler.go.release()

    def take(self, member: Member) -> None:
        if member is not self.trainer and not member.has_turn and not self._has_ended:
            member.go.acquire()
            member.has_turn = True
        if self._has_ended:
            raise Ended

    def give(self, member: Member, is_slow: bool = False) -> None:
        if member.has_turn:
            member.has_turn = False
            member.is_in_slow_wait = is_slow
            self.trainer.go.release()

    @contextlib.contextmanager
    def computing(self, member: Member, is_update: bool) -> Iterator[None]:
        if member is self.trainer:
            if is_update:
                self._run_beside_update()
        elif self._due and self._due.is_done and member is self._samplers[-1] and member.mesh != self.trainer.mesh:
            self.give(member)  # So that the update starts while this program runs.
            self.take(member)
        yield

    @contextlib.contextmanager
    def awaiting(self, sampler: Member) -> Iterator[None]:
        self._due = sampler
        self._round()
        while not sampler.is_done:
            self._round()
        self._samplers.remove(sampler)
        self._due = None
        yield

    def _run_beside_update(self) -> None:
        if not self._samplers or self._samplers[0].mesh == self.trainer.mesh:
            return
        self._round()
        while not (self._samplers[0].is_done or self._samplers[0].is_in_slow_wait):
            self._round()

    def _round(self) -> None:
        for sampler in self._samplers:
            if not sampler.is_done and (sampler is self._due or not sampler.is_in_slow_wait):
                sampler.go.release()
                self.trainer.go.acquire()


def order_for(trainer_mesh: Mesh) -> DispatchLock:
    return DispatchLock(trainer_mesh) if jax.process_count() == 1 else FixedSchedule(trainer_mesh)


class _Current(threading.local):
    order: DispatchLock | None = None
    member: Member


_current = _Current()


@contextlib.contextmanager
def waiting(is_slow: bool = False) -> Iterator[None]:
    """Round work that starts no program on a mesh. All hosts must wait at the same points."""
    if _current.order:
        _current.order.give(_current.member, is_slow)
    try:
        yield
    finally:
        take()


def take() -> None:
    """Ends a wait early."""
    if _current.order:
        _current.order.take(_current.member)


def computing(is_update: bool = False) -> contextlib.AbstractContextManager:
    """Round the wait for a program that this thread has started. Threads on other meshes may go on meanwhile."""
    return _current.order.computing(_current.member, is_update) if _current.order else contextlib.nullcontext()


def own_mesh() -> Mesh | None:
    """The mesh of this thread, if the run has several threads."""
    return _current.member.mesh if _current.order else None
