"""The value of each step of an episode, from how well continuations do."""

import bisect
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import POLICY, Model, Transform
from jaxrl_llm.rollout import Episode, Role
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.rollout.transcripts import AGENT
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.types import Batch

STEP_VALUES = "Monte Carlo values of steps"
"""The trait of an algorithm that has them."""


@recorded
def monte_carlo(
    count: int = 4, separator: str = "\n", max_steps: int = 8, prover: Model = POLICY, outcomes: bool = False
) -> Strategy:
    """Samples as usual, and then has `prover` finish each episode `count` times from the start of each step.

    A step ends with `separator` or with its turn; of more than `max_steps`, neighbours are joined evenly. The steps
    become `batch.segments`. On each token, the extras have the mean reward of the continuations from its step's start
    as `"value_before"` and from its end as `"value_after"`, which for the last step is the episode's own. With
    `outcomes` they have the share that are right instead. Where no continuation is scored, a step changes nothing.
    """
    require(count >= 1 and max_steps >= 1, f"count and max_steps must be at least 1, not {count} and {max_steps}.")
    finisher = AGENT if prover == POLICY else Role("prover", prover)
    segments = Transform(_with_steps)

    def worth(episode: Episode) -> float:
        return float(episode.outcome >= 1) if outcomes and not math.isnan(episode.outcome) else episode.reward

    notes = ("step", "value_before", "value_after")

    @strategy(*{AGENT: 0, finisher: 0}, notes=notes, transforms=(segments,), traits=(STEP_VALUES,))
    def play(game: Game) -> Groups:
        groups = game.groups(game.starts, scored=True)
        cuts = {x: step_starts(x, separator, max_steps) for group in groups for x in group}
        prefixes = {(x.row, x.tokens[:cut]): x.before_token(cut) for x in cuts for cut in cuts[x]}
        finished = game.groups([replace(x, role=finisher) for x in prefixes.values()], count, scored=True)
        found = dict(zip(prefixes, ([v for v in map(worth, x) if not math.isnan(v)] for x in finished), strict=True))

        def valued(x: Episode) -> Episode:
            means = [statistics.fmean(v) if (v := found[x.row, x.tokens[:cut]]) else math.nan for cut in cuts[x]]
            values = [*means, worth(x)]
            for n, value in enumerate(values):
                values[n] = (values[n - 1] if n else 0.0) if math.isnan(value) else value
            return noting_steps(x, cuts[x], step=range(len(cuts[x])), value_before=values, value_after=values[1:])

        return [list(map(valued, group)) for group in groups]

    return play


def noting_steps(episode: Episode, starts: Sequence[int], **notes: Any) -> Episode:
    """With notes that have one number for each of the steps that begin at `starts`."""
    turns, place = [], 0
    for turn in episode.turns:
        steps = [bisect.bisect_right(starts, place + j) - 1 for j in range(len(turn.tokens))]
        turns.append(turn.noting(**{name: [own[n] for n in steps] for name, own in notes.items()}))
        place += len(turn.tokens) + len(turn.observation)
    return replace(episode, turns=tuple(turns))


def step_starts(episode: Episode, separator: str, most: int) -> list[int]:
    """Places in `episode.tokens`."""
    starts, place = set(), 0
    for turn in episode.turns:
        ends = re.finditer(f"(?:{re.escape(separator)})+", turn.text) if separator else ()
        within = (turn.token_at(end.end() - 1) + 1 for end in ends if turn.text[end.end() :].strip())
        starts |= {place, *(place + cut for cut in within if cut < len(turn.tokens))}
        place += len(turn.tokens) + len(turn.observation)
    ordered, count = sorted(starts), min(len(starts), most)
    return [ordered[n * len(ordered) // count] for n in range(count)]


def _with_steps(batch: Batch) -> Batch:
    return replace(batch, segments=batch.note("step").astype("int32"))
