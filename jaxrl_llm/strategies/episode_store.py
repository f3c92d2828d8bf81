"""Keeping episodes for a later step, with the log-probability and the version that each token was sampled with."""

import base64
import itertools
import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data import Image, Tokenizer
from jaxrl_llm.errors import require
from jaxrl_llm.rollout import Episode, Sampling, Turn
from jaxrl_llm.types import Origin, Prompts, Stop

_PLAIN = ("prompt", "shown", "reward", "outcome", "components", "has_own_reward")
_IMAGE = "image as URL"
_TOKEN_BYTES = 16  # An id and a log-probability take at most 11 as text. The rest is for turns and their notes.


def group_bytes(prompts: Prompts, sampling: Sampling) -> int:
    """The room to allow in a strategy's memory for one whole group."""
    row = sum(int(np.prod(x.shape[1:])) * x.dtype.itemsize for x in jax.tree.leaves(prompts))
    return 4 * row + sampling.group_size * (_TOKEN_BYTES * sampling.max_new_tokens + 512)


class EpisodeStore:
    """`take(put(group))` gives a group again at any later step of the run, whether its prompt is drawn there or not."""

    def __init__(
        self, prompts: Prompts, opened: Callable[[Prompts], list[Episode]], tokenizer: Tokenizer, step: int
    ) -> None:
        self._batches, self._opened, self._tokenizer, self._step = [prompts], opened, tokenizer, step
        self._starts: dict[int, Episode] = {}

    @property
    def prompts(self) -> Prompts:
        """What an episode's `row` counts in: the step's batch, and then the prompts of the groups that were taken."""
        if len(self._batches) > 1:
            self._batches = [jax.tree.map(lambda *rows: np.concatenate(rows), *self._batches)]
        return self._batches[0]

    def starts(self) -> list[Episode]:
        """Those of the step's batch."""
        self._starts = {x.row: x for x in self._opened(self.prompts)}
        return list(self._starts.values())

    def problem(self, episode: Episode) -> int:
        """The row of the data that it stems from, which is the same in every step."""
        return int(self.prompts.ids[episode.row])

    def put(self, group: Sequence[Episode]) -> str:
        """Episodes of the first role on one of the data's problems, finished or not, as text."""
        start = self._starts[group[0].row]
        require(
            all(x.example is start.example and x.role == start.role for x in group),
            "Only the first role's episodes on one of the data's problems can be kept together.",
        )
        row = [np.asarray(x[start.row]).tobytes() for x in jax.tree.leaves(self.prompts)]
        turns = [turn for x in group for turn in x.turns]
        numbers = [np.array([x for turn in turns for x in turn.tokens + turn.observation], "<i4")]
        numbers += [np.array([x for turn in turns for x in turn.logprobs], "<f4")]
        numbers += [np.array([x for turn in turns for x in turn.versions_at(self._step)], "<i4")]
        described = json.dumps([_described(x, start) for x in group], default=_as_json)
        pieces = [described.encode(), *(x.tobytes() for x in numbers), *row]
        return " ".join(base64.b64encode(zlib.compress(piece, 1)).decode() for piece in pieces)

    def take(self, text: str) -> list[Episode]:
        """With the origins and scores that they had."""
        described, tokens, logprobs, versions, *row = (zlib.decompress(base64.b64decode(x)) for x in text.split())
        like, structure = jax.tree.flatten(self._batches[0])
        leaves = (np.frombuffer(x, y.dtype).reshape(1, *y.shape[1:]) for x, y in zip(row, like, strict=True))
        prompts, place = jax.tree.unflatten(structure, leaves), sum(len(x.length) for x in self._batches)
        self._batches.append(prompts)
        start = self._starts[place] = replace(self._opened(prompts)[0], row=place)
        ids, chances, steps = (
            iter(np.frombuffer(x, kind).tolist()) for x, kind in ((tokens, "<i4"), (logprobs, "<f4"), (versions, "<i4"))
        )

        def turn(written: int, seen: int, **rest: Any) -> Turn:
            for name, source in dict(tokens=ids, logprobs=chances, versions=steps).items():
                rest[name] = tuple(itertools.islice(source, written))
            rest["images"] = tuple(rest.get("images", ()))
            return Turn(self._tokenizer, observation=tuple(itertools.islice(ids, seen)), **rest)

        def episode(turns: list[dict], stop: int, origin: int, **rest: Any) -> Episode:
            rest["prompt"] = tuple(rest.get("prompt", start.prompt))
            return replace(start, turns=tuple(turn(**x) for x in turns), stop=Stop(stop), origin=Origin(origin), **rest)

        return [episode(**x) for x in json.loads(described, object_hook=_from_json)]


def _as_json(value: Any) -> Any:
    return {_IMAGE: value.url()} if isinstance(value, Image) else value.tolist()


def _from_json(found: dict[str, Any]) -> Any:
    return Image.of(found[_IMAGE]) if found.keys() == {_IMAGE} else found


def _described(episode: Episode, start: Episode) -> dict[str, Any]:
    turns = [
        dict(written=len(x.tokens), seen=len(x.observation), is_open=x.is_open, reward=x.reward)
        | dict(measures=dict(x.measures), notes=dict(x.notes))
        | ({"images": x.images} if x.images else {})
        for x in episode.turns
    ]
    own = {name: value for name in _PLAIN if (value := getattr(episode, name)) != getattr(start, name)}
    return own | dict(turns=turns, stop=episode.stop, origin=episode.origin)
