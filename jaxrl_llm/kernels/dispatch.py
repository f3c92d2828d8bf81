"""Chooses a kernel for each operation, and runs it on every device's own piece.

The Pallas kernels are imported on use, which saves other platforms the time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxrl_llm.kernels import cudnn, experts
from jaxrl_llm.kernels.backends import Backend
from jaxrl_llm.kernels.block_pairs import flat_loop, nested_loops
from jaxrl_llm.kernels.cached_attention import Addresses, Reach, cached_attention
from jaxrl_llm.kernels.masks import TokenIds, can_see, needed_blocks
from jaxrl_llm.kernels.packed_attention import packed_attention
from jaxrl_llm.kernels.pages import LayerCache
from jaxrl_llm.kernels.recurrence import Recur, Signals, StateCache, cached_recurrence, packed_recurrence
from jaxrl_llm.parallel.layout import Axes, Layout
from jaxrl_llm.types import Attend, Span

CACHE_AXES = ("rows", "heads")
_ROWS = ("rows",)
_BY_TOKEN = ("rows", None, "heads")
_FILTERS = (None, "heads")


@dataclass(frozen=True)
class Kernels:
    layout: Layout
    backend: Backend

    def packed_attention(self, ids: TokenIds, longest: int | None = None) -> Attend:
        """The attention function for rows laid out as `ids` says, in which no sequence is longer than `longest`."""
        backend, length = self.backend, ids.group.shape[1]
        block, for_splash = min(backend.attention, length), None
        unwindowed = needed_blocks(ids, block, can_see)
        if backend.kernels == "tpu":
            from jaxrl_llm.kernels import splash

            for_splash = splash.splash_blocks(ids, block) if splash.supports(length) else None

        def attend(query: Array, key: Array, value: Array, cache: None, span: Span) -> tuple[Array, None]:
            window = span.window if span.window and span.window < (longest or length) else None
            kernel: Callable[..., Array]
            if for_splash is not None and window is None:
                kernel = functools.partial(splash.splash_attention, softcap=span.softcap, interpret=backend.interpret)
                mask: tuple = (ids, for_splash)
            else:
                pair = cudnn.FusedPair(backend.interpret) if cudnn.supports(query, span.softcap, backend) else None
                loop = flat_loop if backend.kernels == "gpu" else nested_loops
                kernel = functools.partial(packed_attention, span=Span(window, span.softcap), pair=pair, loop=loop)
                within = functools.partial(can_see, window=window)
                mask = (ids, needed_blocks(ids, block, within) if window else unwindowed)
            inputs = [*((x, _BY_TOKEN) for x in (query, key, value)), *((x, _ROWS) for x in mask)]
            return self.layout.per_shard(kernel, inputs, _BY_TOKEN), cache

        return attend

    def cached_attention(self, addresses: Addresses, reach: Reach | None = None) -> Attend:
        """The attention function for rows whose earlier tokens are in a paged cache, to which it adds theirs.

        Each shard of rows has a pool of its own, so `addresses` counts pages, rows and prompts within the shard.
        """

        def attend(query: Array, key: Array, value: Array, cache: LayerCache, span: Span) -> tuple[Array, LayerCache]:
            kernel = functools.partial(cached_attention, span=span, backend=self.backend, reach=reach)
            inputs = [*((x, _BY_TOKEN) for x in (query, key, value)), (cache, CACHE_AXES), (addresses, _ROWS)]
            outputs: list[Axes] = [_BY_TOKEN, CACHE_AXES]
            return self.layout.per_shard(kernel, inputs, outputs)

        return attend

    def packed_recurrence(self, ids: TokenIds) -> Recur:
        """The recurrence for rows laid out as `ids` says. The backward pass computes each chunk's states again."""

        def recur(signals: Signals, filters: Array, key_width: int, cache: None) -> tuple[Array, None]:
            kernel = jax.checkpoint(functools.partial(packed_recurrence, key_width=key_width))
            inputs = [(signals, _BY_TOKEN), (filters, _FILTERS), (ids, _ROWS)]
            return self.layout.per_shard(kernel, inputs, _BY_TOKEN), cache

        return recur

    def cached_recurrence(self, addresses: Addresses) -> Recur:
        """The recurrence for rows that go on from states in a cache."""

        def recur(signals: Signals, filters: Array, key_width: int, cache: StateCache) -> tuple[Array, StateCache]:
            kernel = functools.partial(cached_recurrence, key_width=key_width)
            inputs = [(signals, _BY_TOKEN), (filters, _FILTERS), (cache, CACHE_AXES)]
            outputs: list[Axes] = [_BY_TOKEN, CACHE_AXES]
            return self.layout.per_shard(kernel, [*inputs, (addresses.at, _ROWS), (addresses.states, _ROWS)], outputs)

        return recur

    def mix_experts(
        self,
        x: Float[Array, "R L D"],
        chosen: Int[Array, "R L k"],
        shares: Float[Array, "R L k"],
        weights: tuple[Array, Array, Array],
        activation: Callable[[Array], Array],
    ) -> Float[Array, "R L D"]:
        """Gated MLPs, whose `weights` are gate, up and down. Tokens go to all devices along the expert axis."""
        gate, up, down = weights
        inputs = [
            *((y, ("routed_rows",)) for y in (x.astype(down.dtype), chosen, shares)),
            (jnp.arange(len(down)), ("experts",)),
            ((gate, up), ("experts", "mlp")),
            (down, ("experts", None, "mlp")),
        ]
        kernel = functools.partial(experts.mix_experts, activation=activation, total=len(down), backend=self.backend)
        return self.layout.per_shard(kernel, inputs, ("routed_rows",), sum_over=("experts", "mlp"))
