"""How much memory a device has, and how much of it arrays take."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import psutil

GIB = 2**30
_GRAIN = GIB // 4  # Like devices report limits that differ a little, and all hosts must choose the same sizes.
_described: dict[str, int] = {}


def capacity_of(devices: Sequence[jax.Device]) -> int:
    """The bytes that JAX may use on each of these like devices. Simulated CPU devices share their host's memory."""
    if devices[0].device_kind in _described:
        return _described[devices[0].device_kind]
    if devices[0].platform == "cpu":
        found = psutil.virtual_memory().total // jax.local_device_count("cpu")
    else:
        statistics = jax.local_devices(backend=devices[0].platform)[0].memory_stats() or {}
        # An allocator without a pool reports no limit. Few accelerators have less than this.
        found = statistics.get("bytes_limit") or 12 * GIB
    return max(found // _GRAIN, 1) * _GRAIN


def describe(device_kind: str, capacity: int) -> None:
    """Gives the capacity of a kind of device that is only compiled for, and so cannot be asked."""
    _described[device_kind] = capacity // _GRAIN * _GRAIN


def bytes_per_device(tree: Any) -> int:
    """What one device holds of a tree of sharded arrays, or of their descriptions."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
