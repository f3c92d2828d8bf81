"""Tokenised prompts in batches of one fixed shape."""

import array
import collections
import copy
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.caching import cached, derived_key, digest
from jaxrl_llm.data.disk_list import View, spool
from jaxrl_llm.data.examples import Example, Share, each_example
from jaxrl_llm.data.formatting import Encoded, Formatting, encode_example, within_limits
from jaxrl_llm.data.image_formats import Placed
from jaxrl_llm.data.order import index_at, part_at
from jaxrl_llm.data.tokenizer import Tokenizer
from jaxrl_llm.errors import require
from jaxrl_llm.extras import ANSWER, IS_CHAT, STEP_LABELS
from jaxrl_llm.types import Images, Prompts, Stored

_BUCKET = 16
_JSON = json.JSONEncoder(sort_keys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


class _Survey:
    """What is known of all the rows, gathered as they go by."""

    def __init__(self) -> None:
        self.sizes, self.contexts = collections.Counter[str](), collections.Counter[str]()
        self.scores: set[str] = set()
        self.lengths = array.array("i")
        self.parts: dict[Share | None, array.array] = {}
        self.fingerprint = ""

    def of(self, rows: Iterable[Encoded]) -> Iterator[Encoded]:
        """Passes the rows on, and is complete after the last."""
        whole = hashlib.sha256()
        for row in rows:
            whole.update(self.add(row))
            yield row
        self.fingerprint = whole.hexdigest()

    def add(self, row: Encoded) -> bytes:
        """Takes a row in, and returns all that training reads of it."""
        example, longest = row.example, max((len(tokens) for tokens, _ in row.responses), default=0)
        for name, size in dict(
            prompt=len(row.prompt),
            answer=len(row.answer),
            responses=len(row.responses),
            response=longest,
            labels=sum(map(len, row.labels)),
            images=max(len(x.at) for x in row.images.values()),
            response_images=max((len(x.at) for x in row.response_images), default=0),
        ).items():
            self.sizes[name] = max(self.sizes[name], size)
        for name, tokens in row.contexts.items():
            self.contexts[name] = max(self.contexts[name], len(tokens))
        judged = [(x.reward, x.scores, x.is_demonstration) for x in example.responses or () if row.responses]
        self.scores.update(name for _, scores, _ in judged for name in scores)
        self.parts.setdefault(example.share, array.array("q")).append(len(self.lengths))
        self.lengths.append(len(row.prompt))
        return _JSON.encode([*row[1:], example.answer, example.columns, judged, example.share]).encode()


class Dataset:
    """Examples with their tokens. Every batch is as wide as the longest prompt, so a run compiles once.

    Args:
        responses: whether batches also hold the responses that the rows bring, for SFT, DPO and their kin.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        examples: Iterable[Example | Mapping[str, Any]],
        formatting: Formatting | None = None,
        responses: bool = False,
    ) -> None:
        formatting, self._survey = formatting or Formatting(), _Survey()
        self.tokenizer = tokenizer
        self._encode = functools.partial(encode_example, tokenizer, formatting=formatting, responses=responses)
        encoded = within_limits(tokenizer, each_example(examples), formatting, responses)
        rows: View[Encoded]
        if key := derived_key(examples):
            key = digest(key, tokenizer.identity, formatting, responses)
            stored: View[Any] = cached(key, itertools.chain(self._survey.of(encoded), [self._survey]))
            rows, self._survey = stored[:-1], stored[-1]
        else:
            rows = spool(self._survey.of(encoded))
        self._rows = rows
        require(bool(rows), "There are no examples. Give at least one.")
        self.examples: Sequence[Example] = View(lambda place: rows[place].example, range(len(rows)))
        sizes = self._survey.sizes
        self.lengths: Sequence[int] = self._survey.lengths
        self.longest, self.most_responses = sizes["prompt"], sizes["responses"]
        self.width, self.response_width = _bucket(self.longest), _bucket(sizes["response"])
        require(
            self.most_responses > 0 or not responses,
            "This algorithm trains on the data's responses, but no row has one. Give a 'completion', 'messages', "
            "'chosen' and 'rejected', or 'responses' and 'rewards'.",
        )

    def __len__(self) -> int:
        return len(self.examples)

    def indices(self, draw: int, size: int, seed: int | None = None, bundle: int = 1) -> list[int]:
        """The rows of the batch numbered `draw`. Each epoch is shuffled by `seed`, or taken in order for None.

        A mixture's parts are drawn by their weights, each in epochs of its own.

        Args:
            bundle: this many neighbouring rows always come together.
        """
        shares, members = zip(*self._survey.parts.items(), strict=True)
        require(
            bundle >= 1 and not any(count % bundle for count in (size, *map(len, members))),
            f"data.bundle is {bundle}, which must divide prompts_per_step ({size}) and the {len(self)} rows.",
        )
        found: list[int] = []
        for place in range(draw * size // bundle, (draw + 1) * size // bundle):
            part, before = part_at(place, [share.weight if share else 1.0 for share in shares])
            start = bundle * index_at(before, len(members[part]) // bundle, seed)
            found += members[part][start : start + bundle]
        return found

    def batch(self, indices: Iterable[int], size: int | None = None) -> Prompts:
        """The prompts at `indices`, as NumPy arrays, with empty rows after them up to `size`."""
        chosen = list(indices)
        size, rows = len(chosen) if size is None else size, [self._rows[i] for i in chosen]

        def numbers(values: Iterable[int]) -> Any:
            return np.pad(np.fromiter(values, np.int32), (0, size - len(rows)))

        def prompts(name: str, width: int) -> Prompts:
            tokens = [row.contexts.get(name, row.prompt) for row in rows]
            images = self._images([row.images.get(name, row.images[""]) for row in rows], (size,), "images")
            return Prompts(_stack(tokens, size, width), numbers(map(len, tokens)), numbers(chosen), images=images)

        extras = {ANSWER: _stack([row.answer for row in rows], size, _bucket(self._survey.sizes["answer"]))}
        extras[IS_CHAT] = numbers(row.is_chat for row in rows) > 0
        if self._survey.sizes["labels"]:
            extras[STEP_LABELS] = self._labels(rows, size)
        return replace(
            prompts("", self.width),
            extras=extras,
            stored=self._stored(rows, size) if self.most_responses else None,
            contexts={
                name: prompts(name, _bucket(max(width, self.longest))) for name, width in self._survey.contexts.items()
            },
        )

    def extended(self, more: Sequence[Example], prepare: Callable[[Example], Example] = lambda x: x) -> "Dataset":
        """With `more` as further rows, prepared and encoded when they are read. Only `batch` and `examples` see them.

        Batches keep their shape, so ask whether a new row `fits`.
        """
        count, extended = len(self), copy.copy(self)

        @functools.lru_cache(maxsize=1024)
        def row(place: int) -> Encoded:
            return self._rows[place] if place < count else self._encode(prepare(more[place - count]))

        extended._rows = View(row, range(count + len(more)))
        extended.examples = View(lambda place: row(place).example, range(count + len(more)))
        return extended

    def fits(self, index: int) -> bool:
        row = self._rows[index]
        sizes = self._survey.sizes
        has_room = len(row.prompt) <= self.width and len(row.images[""].at) <= sizes["images"]
        return has_room and len(row.answer) <= _bucket(sizes["answer"])

    @property
    def image_bytes(self) -> int:
        """What a prompt's pixels take in a batch."""
        count = self._survey.sizes["images"]
        return count and 3 * count * self.tokenizer.sight.cell**2

    def fingerprint(self) -> str:
        """A digest of all that training reads, to tell whether a resumed run has the same data."""
        return self._survey.fingerprint

    def _images(self, rows: list[Placed], shape: tuple[int, ...], kind: str) -> Images | None:
        if not (most := self._survey.sizes[kind]):
            return None
        sight = self.tokenizer.sight
        return sight.stack(rows, shape, -(-most // sight.bucket) * sight.bucket)

    def _labels(self, rows: list[Encoded], size: int) -> np.ndarray:
        found = np.full((size, self.most_responses, self.response_width), np.nan, np.float32)
        for b, row in enumerate(rows):
            for s, labels in enumerate(row.labels):
                found[b, s, list(labels)] = list(labels.values())
        return found

    def _stored(self, rows: list[Encoded], size: int) -> Stored:
        shape = size, self.most_responses
        arrays: Any = [np.zeros((*shape, self.response_width), kind) for kind in (np.int32, bool)]
        arrays += [np.zeros(shape, kind) for kind in (np.int32, bool)]
        tokens, written, length, shown = arrays
        rewards: Any = {name: np.full(shape, np.nan, np.float32) for name in ("reward", *self._survey.scores)}
        for b, row in enumerate(rows):
            for s, (response, (ids, own)) in enumerate(zip(row.example.responses or (), row.responses, strict=True)):
                tokens[b, s, : len(ids)], written[b, s, : len(ids)] = ids, own
                length[b, s], shown[b, s] = len(ids), response.is_demonstration
                for name, value in {"reward": response.reward, **response.scores}.items():
                    rewards[name][b, s] = value
        placed = [x for row in rows for x in (*row.response_images, *[Placed()] * shape[1])[: shape[1]]]
        return Stored(tokens, length, written, shown, rewards, self._images(placed, shape, "response_images"))


def encode(
    tokenizer: Tokenizer,
    examples: Iterable[Example | Mapping[str, Any]],
    formatting: Formatting | None = None,
    responses: bool = False,
) -> Prompts:
    """Tokenises some examples as one batch of `Prompts`. For many batches of one shape, use a `Dataset`.

    Args:
        tokenizer: the policy's.
        examples: `Example`s, or dictionaries that are laid out like the rows of a data file.
        formatting: a system prompt, limits on length and other options.
        responses: whether to encode the responses in the rows too, as SFT and DPO need.

    Example:
        >>> policy, params = jrl.models.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> jrl.data.encode(policy.tokenizer, jrl.envs.arithmetic(4)).length.shape
        (4,)
    """
    dataset = Dataset(tokenizer, examples, formatting, responses)
    return jax.tree.map(jax.numpy.asarray, dataset.batch(range(len(dataset))))


def _bucket(length: int) -> int:
    return max(-(-length // _BUCKET), 1) * _BUCKET


def _stack(rows: Sequence[np.ndarray], size: int, width: int) -> Any:
    stacked = np.zeros((size, width), rows[0].dtype)
    for target, row in zip(stacked, rows, strict=False):
        target[: len(row)] = row
    return stacked
