"""Which rows of a training file are kept for evaluation, and which rows of the evaluation files are used."""

import collections
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data import Example
from jaxrl_llm.data.attachments import named
from jaxrl_llm.data.caching import cached_value, derived_key
from jaxrl_llm.data.disk_list import View
from jaxrl_llm.evaluate.leaks import content_of
from jaxrl_llm.rewards.hosted import cell

DIGEST = "held_out_digest"
"""The key in `run.json`. A run that lacks it was started when rows were held out by their place alone."""


class HeldOut(NamedTuple):
    """The last `size` prompts are held out. `by_content` keeps their other copies out of training too."""

    size: int = 0
    by_content: bool = True

    @classmethod
    def stored(cls, record: Mapping[str, Any]) -> "HeldOut":
        return cls(record["held_out_rows"], DIGEST in record)

    def split(self, rows: Sequence[Example], bundle: int = 1) -> tuple[Sequence[Example], Sequence[Example]]:
        """The rows to train on, and those held out. Rows that come in bundles are taken by their place."""
        if not self.size:
            return rows, []
        kept, held = cached_value(derived_key(rows, "places", self, bundle), lambda: self._places(rows, bundle))
        return View(rows.__getitem__, kept, derived_key(rows, "kept", self, bundle)), [rows[x] for x in held]

    def _places(self, rows: Sequence[Example], bundle: int) -> tuple[np.ndarray, np.ndarray]:
        contents = np.arange(len(rows))
        if self.by_content and bundle == 1:
            hashes = np.fromiter((hash(content_of(row)) for row in rows), np.int64)
            contents = hashes if np.any(hashes != hashes[0]) else contents  # Else other columns set the rows apart.
        last_copies = np.sort(len(rows) - 1 - np.unique(contents[::-1], return_index=True)[1])
        count = self.size if len(last_copies) == len(rows) else min(self.size, max(len(last_copies) // 10, 1))
        held = last_copies[_last(View(rows.__getitem__, last_copies), min(count, len(rows) - 1))]
        return np.flatnonzero(~np.isin(contents, contents[held])), held


def digest_of(held: Sequence[Example]) -> str:
    """It tells later whether a file still gives the rows that were held out."""
    return hashlib.sha256(json.dumps([named(row.prompt) for row in held], default=str).encode()).hexdigest()


def from_every_file(rows: Sequence[Example], count: int) -> Sequence[Example]:
    """The first rows of each file, in shares as equal as their sizes allow. Of several, each names its file."""
    places = collections.defaultdict[str, list[int]](list)
    for place, row in enumerate(rows):
        places[_file_of(row)].append(place)
    in_turn = (place for turn in itertools.zip_longest(*places.values()) for place in turn if place is not None)
    chosen = [rows[place] for place in sorted(itertools.islice(in_turn, count))]
    return list(map(_with_source, chosen)) if len(places) > 1 else chosen


def _last(rows: Sequence[Example], count: int) -> list[int]:
    """The places of the last `count` rows. Of a mixture, each part gives some in proportion to its size."""
    parts = np.fromiter((x.share.part for x in rows if x.share), int) if rows[0].share else np.zeros(len(rows), int)
    members = [np.flatnonzero(parts == part)[::-1] for part in np.unique(parts)]
    return sorted(int(place) for places in members for place in places[: count * len(places) // len(rows)])


def _file_of(row: Example) -> str:
    return row.place.rpartition(", ")[0]


def _with_source(row: Example) -> Example:
    if cell(row, "data_source") is not None:
        return row
    return replace(row, columns={**row.columns, "data_source": Path(_file_of(row)).stem})
