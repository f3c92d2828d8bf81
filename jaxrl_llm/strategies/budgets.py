"""Strategies that spend more samples where a first group shows that they will pay."""

import itertools
import math
import statistics
from dataclasses import replace

from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.rollout import Episode, Role
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.rollout.transcripts import AGENT
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.credit import without_given
from jaxrl_llm.strategies.game import Game

_CONTINUER = Role("continuer")


@recorded
def more_for_hard(most: int = 64, weighted: bool = True, standardised: bool = False) -> Strategy:
    """DARS's strategy. A group of G with a pass rate p below 1/2 gains ceil(G (w h(1/2) - h(p)) / h(p)) episodes, up to
    `most`.

    h(p) = 2 p (1 - p), or 2 sqrt(p (1 - p)) for `standardised` advantages, and w = 2 (1 - p) if `weighted`, else 1.
    A p of 0 counts as 1 / (2 G).
    """

    def signal(rate: float) -> float:
        return 2 * (rate * (1 - rate)) ** (0.5 if standardised else 1)

    def extra(group: list[Episode]) -> int:
        verdicts = [x.outcome >= 1 for x in group if not math.isnan(x.outcome)]
        if not verdicts or (rate := statistics.fmean(verdicts) or 0.5 / len(verdicts)) >= 0.5:
            return 0
        wanted = signal(0.5) * (2 * (1 - rate) if weighted else 1)
        return min(math.ceil(len(group) * (wanted / signal(rate) - 1) - 1e-9), most - len(group))

    @strategy(reshapes=True, group_size=2)
    def deepen(game: Game) -> Groups:
        require(most >= game.group_size, f"`most` is {most}, but group_size alone is {game.group_size}. Raise it.")
        groups = game.groups(game.starts, scored=True)
        counts = list(map(extra, groups))
        more = iter(game.play([x for x, count in zip(game.starts, counts, strict=True) for _ in range(count)]))
        return [[*group, *itertools.islice(more, count)] for group, count in zip(groups, counts, strict=True)]

    return deepen


@recorded
def from_best_lines(
    reward: float = 0.9,
    spread: float = 0.05,
    share: float = 0.5,
    decay: float = 0.95,
    most: int = 4,
    separator: str = "\n",
) -> Strategy:
    """ReST-GRPO's strategy. If a group's rewards have a std of at least `spread` and its best has `reward`, further
    groups go on from that episode's first n lines, as the role "continuer". Those lines are scored with the rest, but
    carry no loss.

    ceil(share * lines) different n are drawn, but at most `most`, each with the weight decay^(n - 1). A line
    ends with a token that holds the `separator`.
    """
    require(
        0 < share <= 1 and 0 < decay <= 1 and most >= 1,
        f"`share` and `decay` must be above 0 and at most 1, and `most` at least 1, not {share}, {decay} and {most}.",
    )

    def prefixes(game: Game, group: list[Episode]) -> list[Episode]:
        scored = [x for x in group if not math.isnan(x.reward)]
        best = max(scored, key=lambda x: x.reward, default=None)
        if best is None or best.reward < reward or statistics.pstdev(x.reward for x in scored) < spread:
            return []
        ends = [
            n + 1 for n, token in enumerate(best.tokens[:-2]) if separator.encode() in game.tokenizer.token_bytes[token]
        ]
        # The smallest of exponential draws over the weights are a weighted sample without replacement.
        keys = {end: math.log(game.random.expovariate(1)) - n * math.log(decay) for n, end in enumerate(ends)}
        chosen = sorted(ends, key=keys.__getitem__)[: min(math.ceil(share * (len(ends) + 1)), most)]
        return [replace(best.before_token(end), role=_CONTINUER) for end in sorted(chosen)]

    @strategy(AGENT, _CONTINUER, notes=("given",), transforms=(without_given,), group_size=2)
    def restart(game: Game) -> Groups:
        groups = game.groups(game.starts, scored=True)
        starts = [x for group in groups for x in prefixes(game, group)]
        more = zip(starts, game.groups(starts), strict=True)
        return groups + [[_with_given(x, start) for x in group] for start, group in more]

    return restart


def _with_given(episode: Episode, start: Episode) -> Episode:
    marked = [
        turn.noting(given=[n < len(given.tokens) for n in range(len(turn.tokens))])
        for turn, given in zip(episode.turns, start.turns, strict=False)
    ]
    return replace(episode, turns=(*marked, *episode.turns[len(marked) :]))
