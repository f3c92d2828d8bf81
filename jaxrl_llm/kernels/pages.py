"""One layer's key/value cache: a pool of pages, each of which holds N consecutive tokens of one sequence."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

NO_PAGE = 2**30
"""Marks an unused entry of a page table. It lies past every pool, so a write to it is dropped."""


class Segment(NamedTuple):
    """Consecutive pages of a pool."""

    keys: Float[Array, "pages K N H"]
    values: Float[Array, "pages K N H"]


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
        found = None
        for first, segment in self.numbered():
            keys, values = (x.at[jnp.maximum(pages - first, 0)].get(mode="clip") for x in segment)
            if found is not None:
                is_here = (pages >= first)[:, None, None, None]
                keys = jnp.where(is_here, keys, found.keys)
                values = jnp.where(is_here, values, found.values)
            found = Segment(keys, values)
        assert found is not None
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
        segments = list(self.segments)
        for number, (first, segment) in enumerate(list(self.numbered())[:reach]):
            # All leading axes are indexed; around a sliced one, XLA would transpose the whole pool and back.
            index = _within(page, first)[..., None], jnp.arange(key.shape[2]), offset[..., None]
            segments[number] = Segment(
                segment.keys.at[index].set(key, mode="drop"), segment.values.at[index].set(value, mode="drop")
            )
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
