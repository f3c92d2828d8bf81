"""Several processes that run the same program. With one process, nothing here communicates or compiles.

All hosts must make the same calls in the same order, so whatever steers a run is exchanged first and decided after.
"""

import contextlib
import functools
import itertools
import json
import os
import pickle
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm import jax_internals
from jaxrl_llm.errors import UserError, describe, require
from jaxrl_llm.parallel import dispatch_lock
from jaxrl_llm.parallel.launchers import bind_address, owns_visible_gpus

__all__ = ["connect", "is_leader"]

HEARTBEAT_SECONDS = 30
"""A host that is silent for this long counts as dead, and the others end."""

TIMEOUT_S = 3600.0

_MESSAGE_BYTES = 4096
_timeout_s = TIMEOUT_S
_stored_messages = itertools.count()


class SharedError(UserError):
    """Every host raises this at the same point, so they can still save a checkpoint together."""


def connect(
    coordinator: str | None = None,
    count: int | None = None,
    index: int | None = None,
    timeout_s: float = TIMEOUT_S,
) -> None:
    """Joins the other hosts. Call it before anything uses a device.

    With no arguments JAX finds them, which works on Cloud TPU, GKE, Slurm and Open MPI.

    Args:
        coordinator: `host:port` on which host 0 listens.
        timeout_s: how long to wait for a host that is alive but does not arrive, as when its reward hangs.
    """
    global _timeout_s
    given = [value is not None for value in (coordinator, count, index)]
    require(all(given) or not any(given), "Give --coordinator, --processes and --process-id together, or none.")
    require(timeout_s > 0, f"--host-timeout must be above 0, but it is {timeout_s}.")
    options: dict[str, Any] = {}
    if coordinator is not None and count is not None and index is not None:
        require(0 <= index < count, f"--process-id must be from 0 to {count - 1}, but it is {index}.")
        require(coordinator.rpartition(":")[2].isdigit(), f"--coordinator must be HOST:PORT, not '{coordinator}'.")
        options = dict(cluster_detection_method="deactivate", coordinator_bind_address=bind_address(coordinator))
    # That service takes SIGTERM for itself, so a run that was told to stop before its first step would go on.
    jax.config.update("jax_enable_preemption_service", False)
    visible = {name: jax.config.values[name] for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices")}
    try:
        jax.distributed.initialize(coordinator, count, index, heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **options)
    except ValueError as error:
        raise UserError(
            f"Cannot find the other hosts ({error}) Give --coordinator, --processes and --process-id."
        ) from error
    if owns_visible_gpus(os.environ):  # JAX has just limited this process to one.
        for name, value in visible.items():
            jax.config.update(name, value)
    _timeout_s = timeout_s
    if jax.default_backend() == "cpu":  # A program read from the cache can hang in its first collective there.
        jax.config.update("jax_enable_compilation_cache", False)


def is_leader() -> bool:
    """Whether this is the host that writes logs and talks to the user."""
    return jax.process_index() == 0


def all_know(error: BaseException | None) -> bool:
    """Whether every host has got this far, with this error or with none."""
    return error is None or jax.process_count() == 1 or isinstance(error, SharedError)


def leave(error: BaseException) -> NoReturn:
    """Ends this process. An ordinary exit would wait for the others, who may be dead, or waiting for this one."""
    if not (is_mistake := isinstance(error, UserError)):
        traceback.print_exception(error)
    advice = "If another host has died, its log says why. Run the same command on all hosts to resume."
    message = error if is_mistake else f"{describe(error)}. {advice}"
    print(f"error: host {jax.process_index()} is leaving the run: {message}", file=sys.stderr, flush=True)
    os._exit(2 if is_mistake else 1)


def gather(array: np.ndarray, phase: str) -> np.ndarray:
    """Every host's `array`, stacked. `phase` says what the others are doing, for the message if one never arrives."""
    if jax.process_count() == 1:
        return array[None]
    if (mesh := dispatch_lock.own_mesh()) and not spans(mesh.devices.flat):
        with _deadline(phase):
            return np.stack(_through_store(array, range(jax.process_count())))
    sharding, share = _gatherer(mesh)
    with _deadline(phase), jax.set_mesh(sharding.mesh):
        return np.asarray(share(jax.make_array_from_process_local_data(sharding, array[None])))


def fetch(tree: Any) -> Any:
    """`jax.device_get` of replicated arrays. All hosts must ask, since some may have none of their devices."""
    leaves = jax.tree.leaves(tree)
    owners = {
        place: min(owners_of(x.sharding.device_set))
        for place, x in enumerate(leaves if jax.process_count() > 1 else ())
        if isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding) and not spans(x.sharding.device_set)
    }
    found = jax.device_get(
        {n: x for n, x in enumerate(leaves) if owners.get(n, jax.process_index()) == jax.process_index()}
    )
    if owners:
        for share in _through_store({n: found[n] for n in owners.keys() & found.keys()}, sorted({*owners.values()})):
            found |= share
    return jax.tree.unflatten(jax.tree.structure(tree), [found[place] for place in range(len(leaves))])


def awaited(tree: Any, is_update: bool = False) -> Any:
    """`fetch` of what this thread's mesh is still computing. Threads on other meshes go on meanwhile."""
    with dispatch_lock.computing(is_update):
        return fetch(tree)


def computed_alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a small jitted function of NumPy arrays, which every host computes for itself.

    It runs on the CPU where JAX has that backend, so it does not queue behind the accelerators' long programs.
    """
    with jax.default_device(_own_device()):
        return jax.device_get(function(*arguments))


@functools.cache
def _own_device() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


def replicated(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """NumPy arrays that all hosts have alike, on the devices of a sharding that splits nothing."""

    def placed(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, np.array(array).__getitem__, array.dtype)

    return jax.tree.map(placed, tree)


def owners_of(devices: Iterable[Any]) -> set[int]:
    return {device.process_index for device in devices}


def spans(devices: Iterable[Any]) -> bool:
    """Whether every host has one of them."""
    return len(owners_of(devices)) == jax.process_count()


def _through_store(value: Any, senders: Sequence[int]) -> list[Any]:
    """The `value` of each of the hosts `senders`, by way of the coordination service and without any device."""
    client = jax_internals.coordination_client()
    timeout = int(1000 * _timeout_s)
    own = jax.process_index()
    key = f"jaxrl_llm/store/{next(_stored_messages)}"
    if own in senders:
        client.key_value_set_bytes(f"{key}/{own}", zlib.compress(pickle.dumps(value), 1))
    found = [client.blocking_key_value_get_bytes(f"{key}/{host}", timeout) for host in senders]
    client.wait_at_barrier("jaxrl_llm/store", timeout)
    if own in senders:
        client.key_value_delete(f"{key}/{own}")
    return [pickle.loads(zlib.decompress(x)) for x in found]


@functools.cache
def _gatherer(mesh: Mesh | None) -> tuple[Any, Any]:
    """On a thread's own mesh, an exchange need not queue behind the programs of another."""
    devices = sorted(mesh.devices.flat if mesh else jax.devices(), key=lambda device: device.process_index)
    grid = Mesh(np.reshape(np.array(devices), (jax.process_count(), -1)), ("hosts", "own"))
    whole = NamedSharding(grid, PartitionSpec())
    return NamedSharding(grid, PartitionSpec("hosts")), jax.jit(lambda x: x, out_shardings=whole)


def exchange(value: Any, phase: str) -> list[Any]:
    """Every host's `value`, which can be written as JSON. A long one takes a second round."""
    text = json.dumps(value).encode()

    def share(text: bytes, size: int) -> list[bytes]:
        return [row.tobytes() for row in gather(np.frombuffer(text.ljust(size), np.uint8), phase)]

    found = share(text if len(text) <= _MESSAGE_BYTES else b"#%d" % len(text), _MESSAGE_BYTES)
    if longest := max(int(x[1:]) if x.startswith(b"#") else 0 for x in found):
        found = share(text, 2 ** longest.bit_length())
    return [json.loads(x) for x in found]


@contextlib.contextmanager
def together(phase: str, is_slow: bool = False) -> Iterator[None]:
    """Round work that each host does alone: all wait for it to end, and if it fails on one, it fails on all.

    Args:
        is_slow: whether it may take as long as a training step. See `dispatch_lock.FixedSchedule`.
    """
    failure, message = None, None
    with dispatch_lock.waiting(is_slow):
        try:
            yield
        except Exception as error:
            if jax.process_count() == 1:
                raise
            failure, message = error, str(error) if isinstance(error, UserError) else describe(error)
    for host, found in enumerate(exchange(message, phase)):
        if found is not None:
            raise SharedError(f"Host {host}, while {phase}: {found}") from failure


def to_host(array: Any) -> np.ndarray:
    """The whole of a sharded array. If it spans hosts, all must ask for it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


@contextlib.contextmanager
def _deadline(phase: str) -> Iterator[None]:
    """A collective cannot be interrupted, so the only way out of one is to end the process."""

    def give_up() -> None:
        message = (
            f"error: host {jax.process_index()} waited {_timeout_s:g} s for another that is still {phase}. "
            "See that host's log, or raise --host-timeout. Run the same command to resume.\n"
        )
        os.write(2, message.encode())
        os._exit(1)

    timer = threading.Timer(_timeout_s, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
