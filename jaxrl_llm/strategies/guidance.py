"""Strategies that help a policy to a right answer. A group has failed if it was scored and has no right episode."""

import math
from collections.abc import Sequence

from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.rollout import Episode
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.strategies.hints import Hint, checked, solution_of

_OPENING = "\n\nA solution begins like this:\n{hint}"


def has_failed(group: Sequence[Episode]) -> bool:
    return any(x.outcome < 1 for x in group) and not any(x.outcome >= 1 for x in group)


def best_of(group: Sequence[Episode]) -> Episode:
    """The first with the highest reward, where right ones come before all others."""
    return max(group, key=lambda x: (x.outcome >= 1, -math.inf if math.isnan(x.reward) else x.reward))


@recorded
def growing_hints(shares: Sequence[float] = (0.25, 0.5, 0.75), template: str = _OPENING, after: int = 0) -> Strategy:
    """GHPO's strategy. While a group fails, it is sampled anew with the next of these `shares` of the solution in its
    prompt.

    The last group is trained on under its own prompt, hint and all. Hints start `after` this many steps.
    """
    checked(template, "hint")
    require(bool(shares) and all(0 < x <= 1 for x in shares), f"Give shares above 0 and at most 1, not {shares}.")

    @strategy(group_size=2)
    def hinted(game: Game) -> Groups:
        groups = game.groups(game.starts, scored=True)
        solutions = {n: solution_of(game.starts[n].example) for n, group in enumerate(groups) if has_failed(group)}
        for share in shares if game.step >= after else ():
            hints = {n: text[: int(share * len(text))] for n, text in solutions.items() if has_failed(groups[n])}
            starts = {n: game.advised(game.starts[n], template.format(hint=x)) for n, x in hints.items() if x}
            for n, group in zip(starts, game.groups(list(starts.values()), scored=True), strict=True):
                groups[n] = group
        return groups

    return hinted


@recorded
def guided_retries(hint: Hint, count: int = 0, replaces: bool = False) -> Strategy:
    """A group that fails gains `count` episodes, by default `group_size`, that are guided by a hint on its best.

    With `replaces` they take the places of its last ones.
    """
    require(callable(hint), f"The hint must be a function such as `written_hint()`, not {hint!r:.60}.")
    require(count >= replaces, f"`count` must be at least {int(replaces)}, but it is {count}.")

    @strategy(reshapes=not replaces, group_size=count + 1 if replaces else 1)
    def retry(game: Game) -> Groups:
        groups, size = game.groups(game.starts, scored=True), count or game.group_size
        failed = [n for n, group in enumerate(groups) if has_failed(group)]
        hints = {n: text for n, text in zip(failed, hint([best_of(groups[n]) for n in failed]), strict=True) if text}
        places = [n for n in hints for _ in range(size)]
        retries = iter(game.guided([game.starts[n] for n in places], [hints[n] for n in places]))
        for n in hints:
            groups[n] = groups[n][: -size if replaces else None] + [next(retries) for _ in range(size)]
        return groups

    return retry


@recorded
def refined(critique: Hint, only_failed: bool = False) -> Strategy:
    """A group is `group_size` - 1 plain episodes and the best of their revisions, each guided by a critique.

    With `only_failed`, only a group that fails is revised, and only its best episode. A group with no revision gets
    one more plain episode.
    """
    require(callable(critique), f"The critique must be a function such as `verdict_with_gold()`, not {critique!r:.60}.")

    @strategy(group_size=2)
    def refine(game: Game) -> Groups:
        groups = game.groups(game.starts, game.group_size - 1, scored=True)
        if only_failed:
            attempts = [(n, best_of(group)) for n, group in enumerate(groups) if has_failed(group)]
        else:
            attempts = [(n, x) for n, group in enumerate(groups) for x in group if not math.isnan(x.reward)]
        asked = [(n, text) for (n, _), text in zip(attempts, critique([x for _, x in attempts]), strict=True) if text]
        asked += [(n, "") for n in sorted({*range(len(groups))} - {n for n, _ in asked})]
        played = game.score(game.guided([game.starts[n] for n, _ in asked], [text for _, text in asked]))
        candidates = [list[Episode]() for _ in groups]
        for (n, _), x in zip(asked, played, strict=True):
            candidates[n].append(x)
        return [[*group, best_of(own)] for group, own in zip(groups, candidates, strict=True)]

    return refine
