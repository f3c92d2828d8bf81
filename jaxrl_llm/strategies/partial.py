"""Long responses that are written over several steps."""

import itertools

from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.rollout import Episode, Sampling
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.episode_store import group_bytes
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.types import Prompts


@recorded
def partial_rollouts(tokens: int = 256, lag: int = 3) -> Strategy:
    """Kimi k1.5's strategy. A step samples `tokens` more of each episode, and those that have not ended go on in the
    next.

    A group is trained on when all its episodes have ended, the oldest first, and at most a batch of them in a step.
    One that has waited for `lag` steps is played to its end. If no group is ready, all get another `tokens`.

    Each token keeps its own version and log-probability, so importance weights can correct for the older ones. The
    groups that wait are part of the checkpoint.
    """
    require(tokens >= 1 and lag >= 1, f"Partial rollouts need `tokens` and `lag` of at least 1, not {tokens}, {lag}.")

    def room(prompts: Prompts, sampling: Sampling) -> int:
        return min(lag, -(-sampling.max_new_tokens // tokens)) * len(prompts.length) * group_bytes(prompts, sampling)

    @strategy(memory_bytes=room)
    def carry_over(game: Game) -> Groups:
        waiting = game.memory.get("waiting", [])
        ages = [age for age, _ in waiting] + [0] * len(game.starts)
        groups = [game.shelf.take(text) for _, text in waiting] + [[x] * game.group_size for x in game.starts]
        due = sum(age >= lag for age in ages)
        groups = _played(game, groups[:due], None) + _played(game, groups[due:], tokens)
        while not (ready := [n for n, group in enumerate(groups) if all(x.stop for x in group)][: len(game.starts)]):
            groups = _played(game, groups, tokens)
        left = sorted({*range(len(groups))} - {*ready})
        game.memory["waiting"] = [(ages[n] + 1, game.shelf.put(groups[n])) for n in left]
        return [groups[n] for n in ready]

    return carry_over


def _played(game: Game, groups: list[list[Episode]], tokens: int | None) -> list[list[Episode]]:
    played = iter(game.play([x for group in groups for x in group], tokens=tokens))
    return [list(itertools.islice(played, len(group))) for group in groups]
