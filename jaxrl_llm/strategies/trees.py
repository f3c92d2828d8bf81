"""Strategies that grow a tree from each prompt."""

import collections
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scipy.cluster import hierarchy

from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.parts import traits
from jaxrl_llm.rollout import Episode, Role, Turn
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.rollout.transcripts import AGENT
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.credit import without_given
from jaxrl_llm.strategies.game import Game

_BY_TURN = {traits.EPISODES: "its strategy branches at turns. Set its `environment`."}
_CANDIDATE = Role("candidate")


@recorded
def turn_tree(kept: int = 2) -> Strategy:
    """TreePS-RAG's strategy. At each turn a prompt's open branches share `group_size` children.

    Of a parent's children that go on, `kept` stay: one of each cluster by the overlap of their observations' lines.
    The note `"advantage"` is (2 V - V of the root - V of the parent) / sqrt(leaves below), where V is the mean reward
    of a node's leaves. A group is `group_size` paths to a leaf, drawn at random.
    """
    require(kept >= 1, f"At least 1 child must be kept, not {kept}.")

    @strategy(notes=("advantage",), requires=_BY_TURN)
    def grow(game: Game) -> Groups:
        parents, leaves = game.starts, list[Episode]()
        while parents:
            width = collections.Counter(x.row for x in parents)
            counts = [-(-game.group_size // width[x.row]) for x in parents]
            starts = [x for x, count in zip(parents, counts, strict=True) for _ in range(count)]
            played = iter(game.play(starts, until=lambda episode: True))
            families = [list(itertools.islice(played, count)) for count in counts]
            leaves += [x for family in families for x in family if x.stop]
            parents = [x for family in families for x in _varied([x for x in family if not x.stop], kept)]
        leaves = game.score(sorted(leaves, key=lambda x: x.row))
        trees = (_credited([x for x in leaves if x.row == start.row]) for start in game.starts)
        return [game.random.sample(paths, min(len(paths), game.group_size)) for paths in trees]

    return grow


def _varied(children: list[Episode], count: int) -> list[Episode]:
    if len(children) <= count:
        return children
    found = [set(x.turns[-1].seen.splitlines()) for x in children]
    distances = [1 - len(a & b) / max(len(a | b), 1) for a, b in itertools.combinations(found, 2)]
    clusters = hierarchy.cut_tree(hierarchy.linkage(distances, "average"), count)[:, 0].tolist()
    return [children[clusters.index(cluster)] for cluster in dict.fromkeys(clusters)]


def _credited(leaves: list[Episode]) -> list[Episode]:
    def nodes(leaf: Episode) -> list[tuple]:
        return [tuple(turn.tokens for turn in leaf.turns[:depth]) for depth in range(len(leaf.turns) + 1)]

    below = collections.defaultdict(list)
    for leaf in leaves:
        for node in () if math.isnan(leaf.reward) else nodes(leaf):
            below[node].append(leaf.reward)
    value = {node: statistics.fmean(rewards) for node, rewards in below.items()}

    def credit(node: tuple) -> float:
        return (2 * value[node] - value[()] - value[node[:-1]]) / math.sqrt(len(below[node])) if node in value else 0.0

    return [leaf.noting(advantage=list(map(credit, nodes(leaf)[1:]))) for leaf in leaves]


@dataclass
class _Branch:
    episode: Episode
    searched: int = 0
    """Its tokens before this place have been offered as forks, or are its parent's."""
    parent: "_Branch | None" = None
    """Until the lookahead has spared it."""


@recorded
def lookahead_tree(
    share: float | Callable[[int], Any] = 1.0,
    probability: float = 0.25,
    gap: float = 0.15,
    distance: float = 0.4,
    lookaheads: Sequence[int] = (20, 30, 50),
) -> Strategy:
    """LATR's strategy. Branches take the likeliest token, and fork at any other above `probability` and within `gap` of
    it.

    A fork is pruned if, after any of `lookaheads` tokens, its edit distance from its parent is below `distance` a
    token. Once there are `share` of `group_size` branches they go on by sampling, and plain samples fill the group.
    """
    require(0 < probability < 1 and min(lookaheads, default=0) >= 1, "Give a probability in (0, 1), and lookaheads.")
    manner: dict[str, Any] = dict(greedy=True, tokens=max(lookaheads), alternatives=max(int(1 / probability), 2))

    def forks(branch: _Branch) -> list[tuple[int, int, float]]:
        offered = [x for turn in branch.episode.turns for x in (*turn.alternatives, *[{}] * len(turn.observation))]
        return [
            (place, token, logprob)
            for place, chances in enumerate(offered[branch.searched :], branch.searched)
            for token, logprob in list(chances.items())[1:]
            if math.exp(logprob) > max(probability, math.exp(max(chances.values())) - gap)
        ]

    def survives(branch: _Branch) -> bool:
        if branch.parent is None:
            return True
        own, other = (x.episode.tokens[branch.searched :] for x in (branch, branch.parent))
        spans = [
            n
            for n in lookaheads
            if n <= min(len(own) - bool(branch.episode.stop), len(other) - bool(branch.parent.episode.stop))
        ]
        return all(edit_distance(own[:n], other[:n]) >= distance * n for n in spans)

    @strategy()
    def grow(game: Game) -> Groups:
        wanted = round(min(max(float(share(game.step) if callable(share) else share), 0), 1) * game.group_size)
        trees = [[_Branch(start)] * min(wanted, 1) for start in game.starts]
        growing, offers = trees * (wanted > 1), collections.defaultdict[int, list](list)
        while growing:
            branches = [branch for tree in growing for branch in tree]
            for branch, episode in zip(branches, game.play([x.episode for x in branches], **manner), strict=True):
                branch.episode = episode
            for tree in growing:
                tree[:], waiting = filter(survives, tree), offers[id(tree)]
                for branch in tree:
                    waiting += [(*fork, branch) for fork in forks(branch)]
                    branch.searched, branch.parent = len(branch.episode.tokens), None
                waiting.sort(key=lambda offer: offer[0])
                while waiting and len(tree) < wanted:
                    place, token, logprob, parent = waiting.pop(0)
                    tree.append(_Branch(_forked(parent.episode, place, token, logprob, game), place + 1, parent))
            growing = [
                tree
                for tree in growing
                if any(x.parent for x in tree) or (len(tree) < wanted and not all(x.episode.stop for x in tree))
            ]
        starts = [
            x
            for start, tree in zip(game.starts, trees, strict=True)
            for x in (*(branch.episode for branch in tree), *[start] * (game.group_size - len(tree)))
        ]
        played = game.play(starts)
        return [played[first : first + game.group_size] for first in range(0, len(played), game.group_size)]

    return grow


def _forked(episode: Episode, place: int, token: int, logprob: float, game: Game) -> Episode:
    turns = list(episode.before_token(place).turns)
    turn = turns.pop() if turns and turns[-1].is_open else Turn(game.tokenizer)
    turn = replace(
        turn, tokens=(*turn.tokens, token), logprobs=(*turn.logprobs, logprob), alternatives=(*turn.alternatives, {})
    )
    return episode.with_turns([*turns, turn])


def edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    row = list(range(len(second) + 1))
    for count, a in enumerate(first, 1):
        before, row = row, [count]
        for place, b in enumerate(second):
            row.append(min(before[place] + (a != b), before[place + 1] + 1, row[-1] + 1))
    return row[-1]


@recorded
def turn_candidates(count: int = 16) -> Strategy:
    """SWEET-RL's strategy. Besides the usual group, `count` other actions for each turn of its first episode.

    They have the role "candidate" and the reward 0. The environment never sees them, and only they carry loss.
    """
    require(count >= 2, f"A turn needs at least 2 candidates, not {count}.")

    @strategy(AGENT, _CANDIDATE, notes=("given",), transforms=(without_given,), requires=_BY_TURN)
    def branch(game: Game) -> Groups:
        groups = game.groups(game.starts)
        prefixes = [group[0].before_turn(turn) for group in groups for turn in range(len(group[0].turns))]
        starts = [replace(x.noting(given=[1] * len(x.turns)), role=_CANDIDATE) for x in prefixes]
        return [*groups, *([x.rewarded(0) for x in group] for group in game.groups(starts, count, replies=False))]

    return branch
