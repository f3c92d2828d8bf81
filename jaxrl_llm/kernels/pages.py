"""One layer's key/value cache: a pool of pages, each of which holds N consecutive tokens of one sequence."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxrl_llm.kernels.int8 import quantize

NO_PAGE = 2**30
"""Marks an unused entry of a page table. It lies past every pool, so a write to it is dropped."""


class Segment(NamedTuple):
    """Consecutive pages of a pool."""

    keys: Float[Array, "pages K N H"]
    values: Float[Array, "pages K N H"]
    key_scales: Float[Array, "pages K 1 N"] | None = None
    """If the keys and values are 8-bit integers: what each token's are to be multiplied by, in float32."""
    value_scales: Float[Array, "pages K 1 N"] | None = None

    def widened(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The keys and the values as the numbers that they stand for."""
        if self.key_scales is None or self.value_scales is None:
            return self.keys, self.values
        return (self.keys * self.key_scales.mT).astype(dtype), (self.values * self.value_scales.mT).astype(dtype)


def scaled(by_key: Float[Array, "... M N"], scales: Float[Array, "... 1 N"] | None) -> Float[Array, "... M N"]:
    """Applies a segment's scales to scores or to weights, so that the products can read its integers as they lie."""
    return by_key if scales is None else by_key * scales


class LayerCache(NamedTuple):
    """A pool whose pages are numbered through its segments.

    A kernel that reads whole arrays can read a part of the pool only if that part is an array of its own, since XLA
    copies a slice. Other kernels have one segment.
    """

    segments: tuple[Segment, ...]

    @property
    def page_size(self) -> int:
        return self.segments[0].keys.shape[2]

    def numbered(self) -> Iterator[tuple[int, Segment]]:
        """Each segment, after the number of its first page."""
        first = 0
        for segment in self.segments:
            yield first, segment
            first += len(segment.keys)

    def read(self, pages: Int[Array, "R"]) -> Segment:
        """Copies of `pages`. `NO_PAGE` gives some other page, which the caller must mask."""

        def copies(first: int, segment: Segment) -> Segment:
            return jax.tree.map(lambda x: x.at[jnp.maximum(pages - first, 0)].get(mode="clip"), segment)

        (_, lowest), *higher = self.numbered()
        found = copies(0, lowest)
        for first, segment in higher:
            is_here = (pages >= first)[:, None, None, None]
            found = jax.tree.map(functools.partial(jnp.where, is_here), copies(first, segment), found)
        return found

    def write(
        self,
        key: Float[Array, "R L K H"],
        value: Float[Array, "R L K H"],
        page: Int[Array, "R L"],
        offset: Int[Array, "R L"],
        reach: int | None = None,
    ) -> "LayerCache":
        """Stores each token at its `offset` in its `page`, which lies in one of the first `reach` segments."""
        segments, scales = list(self.segments), []
        if segments[0].key_scales is not None:
            (key, key_scale), (value, value_scale) = (quantize(x.astype(jnp.float32)) for x in (key, value))
            scales = [key_scale, value_scale]
        for number, (first, segment) in enumerate(list(self.numbered())[:reach]):
            # All leading axes are indexed; around a sliced one, XLA would transpose the whole pool and back.
            head, place = (_within(page, first)[..., None], jnp.arange(key.shape[2])), offset[..., None]
            indices = [(*head, place)] * 2 + [(*head, jnp.zeros_like(place), place)] * 2
            parts = zip(jax.tree.leaves(segment), indices, (key, value, *scales), strict=False)
            segments[number] = Segment(*(x.at[index].set(new, mode="drop") for x, index, new in parts))
        return LayerCache(tuple(segments))

    def move(self, sources: Int[Array, "R"], targets: Int[Array, "R"]) -> "LayerCache":
        """Copies the pages `sources` over the pages `targets`."""
        moved = self.read(sources)

        def put(first: int, segment: Segment) -> Segment:
            return jax.tree.map(lambda x, new: x.at[_within(targets, first)].set(new, mode="drop"), segment, moved)

        return LayerCache(tuple(put(first, segment) for first, segment in self.numbered()))


def _within(pages: Array, first: int) -> Array:
    """Page numbers as a segment counts them. An earlier page must not become negative, which would wrap round."""
    return jnp.where(pages >= first, pages - first, NO_PAGE) if first else pages
