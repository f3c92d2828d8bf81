"""The order in which threads get the turn. Names stand for meshes, and entries in a list for programs."""

import random
import threading
import time

import pytest

from jaxrl_llm.parallel import dispatch_lock
from jaxrl_llm.parallel.dispatch_lock import DispatchLock, FixedSchedule


def programs_started(order, sampler_mesh, seed, turns=1, steps=4, staleness=2):
    """A run whose waits take random times. Each batch has some `turns` in an environment, and then its reward."""
    started, in_flight, delays = [], [], random.Random(seed)

    def sampler(member, number):
        with order.joined(member):
            for turn in range(turns):
                started.append(f"sample {number}.{turn}")
                with dispatch_lock.computing():
                    time.sleep(delays.random() / 500)
                with dispatch_lock.waiting(is_slow=turn == turns - 1):
                    time.sleep(delays.random() / 200)
            started.append(f"exchange {number}")

    with order.joined(order.trainer):
        for step in range(steps):
            for number in range(step + len(in_flight), min(step + staleness + 1, steps)):
                member = order.add(sampler_mesh)
                in_flight.append((member, threading.Thread(target=sampler, args=(member, number), daemon=True)))
                in_flight[-1][1].start()
            member, thread = in_flight.pop(0)
            with order.awaiting(member):
                thread.join()
            started.append(f"update {step}")
            with dispatch_lock.computing(is_update=True):
                time.sleep(delays.random() / 500)
            started.append(f"log {step}")
    return started


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("sampler_mesh", ["trainer's", "own"])
def test_a_fixed_schedule_does_not_depend_on_time(sampler_mesh, turns):
    first, *others = (programs_started(FixedSchedule("trainer's"), sampler_mesh, seed, turns) for seed in range(5))
    assert len(first) == 4 * (turns + 3)
    assert others == [first] * 4


def test_with_its_own_mesh_the_sampler_runs_beside_the_update():
    started = programs_started(FixedSchedule("trainer's"), "own", 0, turns=2, steps=3, staleness=1)
    assert started[started.index("exchange 1") :][:5] == ["exchange 1", "sample 2.0", "update 1", "sample 2.1", "log 1"]
    started = programs_started(FixedSchedule("trainer's"), "own", 0, steps=3, staleness=1)
    assert started[started.index("exchange 1") :][:4] == ["exchange 1", "sample 2.0", "update 1", "log 1"]


def test_on_one_host_a_mesh_is_kept_while_it_computes_and_others_go_on():
    order, ran = DispatchLock("trainer's"), {name: threading.Event() for name in ("trainer's", "own")}

    def sampler(member):
        with order.joined(member):
            ran[member.mesh].set()

    with order.joined(order.trainer):
        for mesh in ran:
            threading.Thread(target=sampler, args=(order.add(mesh),), daemon=True).start()
        assert not ran["own"].wait(0.05)
        with dispatch_lock.computing():
            assert ran["own"].wait(60)
            assert not ran["trainer's"].wait(0.05)
        with dispatch_lock.waiting():
            assert ran["trainer's"].wait(60)
