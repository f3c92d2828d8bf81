"""Groups of episodes as a `Rollout`, in one of a few shapes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data import Tokenizer
from jaxrl_llm.data.image_formats import Placed
from jaxrl_llm.errors import require
from jaxrl_llm.extras import ANSWER, IMAGES, MEASURES, SPAN_REWARDS, TURN_MEASURES, TURN_REWARDS
from jaxrl_llm.masked import widened
from jaxrl_llm.rollout.environments import Environment, Episodes
from jaxrl_llm.rollout.transcripts import Episode, Turn
from jaxrl_llm.types import Images, Prompts, Rollout, Stop, turns_of

Groups = Sequence[Sequence[Episode]]


def doubled(size: int, needed: int) -> int:
    """The first of size, 2 size, 4 size and so on that is at least `needed`."""
    return size << max(-(-needed // size) - 1, 0).bit_length()


def padded(rows: Sequence[Any], width: int, dtype: Any) -> Any:
    table = np.zeros((len(rows), width), dtype)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def alike(episodes: Iterable[Episode], key: Callable[[Episode], Any], most: int) -> list[list[Episode]]:
    """Runs of at most `most` neighbours with the same `key`."""
    runs: list[list[Episode]] = []
    latest = None
    for episode in episodes:
        if (found := key(episode)) != latest or len(runs[-1]) == most:
            runs.append([])
        runs[-1].append(episode)
        latest = found
    return runs


def cells(groups: Groups, size: int, read: Callable[[Episode], Any], dtype: Any, width: int | None = None) -> Any:
    """`[B,G]` of what `read` gives for each episode, or `[B,G,width]` if that is a list. Gaps are 0."""
    if width is None:
        return padded([list(map(read, group)) for group in groups], size, dtype)
    rows = [read(group[g]) if g < len(group) else () for group in groups for g in range(size)]
    return padded(rows, width, dtype).reshape(len(groups), size, width)


def to_rollout(
    groups: Groups,
    batch: Prompts,
    tokenizer: Tokenizer,
    size: int,
    width: int,
    settings: Sequence[Episodes],
    version: int = 0,
    notes: Collection[str] = (),
) -> Rollout:
    """`[len(groups), size, width]`. `batch` has the rows they stem from, and `settings` their environments."""

    def by_token(read: Callable[[Turn], Any], dtype: Any) -> Any:
        def row(episode: Episode) -> list:
            own = (np.broadcast_to(read(turn), len(turn.tokens)).tolist() for turn in episode.turns)
            return [
                x for turn, found in zip(episode.turns, own, strict=True) for x in found + [0] * len(turn.observation)
            ]

        return cells(groups, size, row, dtype, width)

    def by_turn(read: Callable[[Turn], float], counts: Callable[[Episode], bool] = bool) -> Any:
        most = max(x.max_turns for x in settings)
        return cells(groups, size, lambda x: list(map(read, x.turns)) * counts(x), np.float32, most)

    def note(name: str) -> Any:
        return by_token(lambda turn: turn.notes.get(name, 0.0), np.float32)

    for episode in (episode for group in groups for episode in group):
        require(len(episode.tokens) <= width, f"A strategy made an episode of over max_new_tokens={width} tokens.")
    tokens, written = cells(groups, size, lambda x: x.tokens, np.int32, width), by_token(lambda turn: True, bool)
    extras: dict[str, Any] = {name: note(name) for name in notes}
    if environments := [x.environment for x in settings if isinstance(x.environment, Environment)]:
        names = dict.fromkeys(name for environment in environments for name in environment.measures)
        measures = {name: by_turn(lambda turn, name=name: turn.measures.get(name, 0.0)) for name in names}  # type: ignore[misc]
        extras |= {TURN_MEASURES: measures, MEASURES: {name: x.sum(axis=-1) for name, x in measures.items()}}
        extras[TURN_REWARDS] = by_turn(lambda turn: turn.reward, lambda x: not x.has_own_reward)
        if tokenizer.image_format:
            placed = [group[g].images_seen if g < len(group) else Placed() for group in groups for g in range(size)]
            extras[IMAGES] = tokenizer.image_format.stack(placed, (len(groups), size))
        if any(environment.rewards_spans for environment in environments):
            extras[SPAN_REWARDS] = (
                note(SPAN_REWARDS) * cells(groups, size, lambda x: not x.has_own_reward, bool)[..., None]
            )
    return Rollout(
        prompts=_prompts(groups, batch, tokenizer),
        tokens=tokens,
        length=cells(groups, size, lambda x: len(x.tokens), np.int32),
        logprobs=by_token(lambda turn: turn.logprobs, np.float32),
        written=written,
        turn=turns_of(written),
        version=version + by_token(lambda turn: np.subtract(turn.versions_at(version), version), np.int32),
        stop=cells(groups, size, _stop, np.int32),
        origin=cells(groups, size, lambda x: x.origin, np.int32),
        max_new_tokens=width,
        extras=extras,
        spelling=tokenizer.spelling,
    )


def _stop(episode: Episode) -> Stop:
    """One that a strategy left unfinished has met a limit of that strategy's."""
    if episode.stop or not episode.turns:
        return episode.stop
    return Stop.TOKEN_LIMIT if episode.turns[-1].is_open else Stop.TURN_LIMIT


def _prompts(groups: Groups, batch: Prompts, tokenizer: Tokenizer) -> Prompts:
    """What a row brought is kept. But where a group has a prompt of its own, all models are shown that."""
    require(
        all(x.prompt == group[0].prompt for group in groups for x in group), "A group's episodes must share a prompt."
    )
    rows = jax.tree.map(lambda x: np.asarray(x)[[group[0].row if group else 0 for group in groups]], batch)
    own = [group[0].prompt if group else () for group in groups]
    is_new = [x != tuple(tokens[:length]) for x, tokens, length in zip(own, rows.tokens, rows.length, strict=True)]
    placed = [
        group[0].images_shown(tokenizer) if group and new else Placed()
        for group, new in zip(groups, is_new, strict=True)
    ]

    def images(kept: Images | None) -> Images | None:
        if not any(is_new) or (kept is None and not any(x.at for x in placed)):
            return kept

        def chosen(new: Any, old: Any) -> Any:
            return np.where(
                np.reshape(is_new, (-1, *[1] * (new.ndim - 1))), widened(new, old.shape), widened(old, new.shape)
            )

        fresh = tokenizer.sight.stack(placed, (len(groups),))
        return fresh if kept is None else jax.tree.map(chosen, fresh, kept)

    def showing(prompts: Prompts) -> Prompts:
        kept = (tokens[:length] for tokens, length in zip(prompts.tokens, prompts.length, strict=True))
        shown = [new if changed else old for new, old, changed in zip(own, kept, is_new, strict=True)]
        lengths: Any = np.array(list(map(len, shown)), np.int32)
        width = doubled(prompts.tokens.shape[1], int(lengths.max()))
        return replace(prompts, tokens=padded(shown, width, np.int32), length=lengths, images=images(prompts.images))

    extras = dict(rows.extras)
    if ANSWER in extras:
        answers = [list((group[0].example.answer or "").encode()) if group else [] for group in groups]
        extras[ANSWER] = padded(answers, doubled(rows.answer.shape[1], max(map(len, answers))), np.uint8)
    return replace(showing(rows), extras=extras, contexts={name: showing(x) for name, x in rows.contexts.items()})
