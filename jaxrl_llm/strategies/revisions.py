"""Strategies that go back in an episode: to try again with advice, or to erase a failure."""

import difflib
import itertools
import math
import re
from dataclasses import replace

from jaxrl_llm.calls import recorded
from jaxrl_llm.data.preparations import extended
from jaxrl_llm.errors import require
from jaxrl_llm.parts import traits
from jaxrl_llm.rollout import Episode, Role, Turn
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.rollout.transcripts import AGENT
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.credit import with_edits_rescored, without_given
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.types import Origin
from jaxrl_llm.verifiers.reader import last_tagged

_REFLECTOR, _ADVISED = Role("reflector", episodes=False), Role("advised")
_REFLECT = (
    "\n\nThis attempt earned {reward:g}:\n{turns}\n\nIf it can be bettered, give the first turn to change as "
    "<restart>1</restart>, and say what to do there between <advice> and </advice>."
)


@recorded
def reflect_and_retry() -> Strategy:
    """R3L's strategy. Half of a group is sampled. The model reflects on each, and retries from the turn that it names.

    The retry joins the group without the advice, and the turns before that one carry no loss in either. If it is right,
    and better or shorter, the reflection and the retry with its advice are also kept, as "reflector" and "advised".
    """

    @strategy(AGENT, _REFLECTOR, _ADVISED, notes=("given",), transforms=(without_given,), group_size=2)
    def retry(game: Game) -> Groups:
        first = [x for group in game.groups(game.starts, game.group_size // 2, scored=True) for x in group]
        scored = [x for x in first if not math.isnan(x.reward)]
        reflections = dict(zip(scored, game.play([_reflection(game, x) for x in scored]), strict=True))
        plans = {x: plan for x, reflection in reflections.items() if (plan := _plan(reflection.text, len(x.turns)))}
        starts = [game.advised(x.before_turn(turn), f"\n\nAdvice: {advice}") for x, (turn, advice) in plans.items()]
        retries = dict(zip(plans, game.score(game.play(starts)), strict=True))

        groups, lessons = {x.row: list[Episode]() for x in first}, list[list[Episode]]()
        for x in first:
            if x not in retries:
                groups[x.row].append(x)
                continue
            old, new = (y.noting(given=[n < plans[x][0] for n in range(len(y.turns))]) for y in (x, retries[x]))
            groups[x.row] += [old, replace(new, prompt=x.prompt, origin=Origin.GUIDED)]
            if new.outcome >= 1 and (new.reward > x.reward or len(new.turns) < len(x.turns)):
                lessons += [[reflections[x].rewarded(1)], [replace(new, role=_ADVISED)]]
        return [*groups.values(), *lessons]

    return retry


def _reflection(game: Game, episode: Episode) -> Episode:
    turns = "\n".join(f"Turn {n}: {turn.text}{turn.seen}" for n, turn in enumerate(episode.turns, 1))
    return game.start(episode, _REFLECTOR, extended(episode.shown, _REFLECT.format(reward=episode.reward, turns=turns)))


def _plan(text: str, turns: int) -> tuple[int, str] | None:
    number, advice = ((last_tagged(text, tag) or "").strip() for tag in ("restart", "advice"))
    return (int(number) - 1, advice) if advice and number in map(str, range(1, turns + 1)) else None


@recorded
def rolled_back(retries: int = 3, similarity: float = 0.5, share: float = 1.0) -> Strategy:
    """CLEANER's strategy. When a call works after up to `retries` that failed, those are erased and the episode goes
    on.

    If the first failed call and the fixed one are at least `similarity` alike, the first's reasoning is kept with the
    fixed call; otherwise the whole turn is replaced. Only a `share` of the episodes is treated.
    """
    require(retries >= 1 and 0 <= share <= 1, f"Give at least 1 retry and a share from 0 to 1, not {retries}, {share}.")

    def failures(episode: Episode) -> int:
        """How many the last turn makes up for."""
        *earlier, last = (x.measures for x in episode.turns)
        count = len([*itertools.takewhile(lambda x: x.get("failed_calls"), reversed(earlier))])
        return count if last.get("calls") and not last.get("failed_calls") and count <= retries else 0

    def cleaned(episode: Episode) -> Episode:
        if episode.stop:
            return episode
        *kept, failed = episode.turns[: -failures(episode)]
        fixed = episode.turns[-1]
        (old, start), (new, place) = _call(failed), _call(fixed)
        if difflib.SequenceMatcher(None, old, new, autojunk=False).ratio() >= similarity:
            tokens, logprobs = (
                failed.tokens[:start] + fixed.tokens[place:],
                failed.logprobs[:start] + fixed.logprobs[place:],
            )
            fixed = replace(fixed, tokens=tokens, logprobs=logprobs, notes={})
        return episode.with_turns([*kept, fixed.noting(edited=1)])

    requires = {traits.EPISODES: "its strategy erases failed calls. Set its `environment` to `Tools`."}

    @strategy(notes=("edited",), transforms=(with_edits_rescored,), requires=requires)
    def purify(game: Game) -> Groups:
        starts = [x for x in game.starts for _ in range(game.group_size)]
        chosen = [game.random.random() < share for _ in starts]
        treated = list(itertools.compress(starts, chosen))
        others = game.play([x for x, is_chosen in zip(starts, chosen, strict=True) if not is_chosen])
        while not all(x.stop for x in treated):
            treated = list(map(cleaned, game.play(treated, until=lambda episode: failures(episode) > 0)))
        return [[x for x in (*treated, *others) if x.row == start.row] for start in game.starts]

    return purify


def _call(turn: Turn) -> tuple[str, int]:
    """What stands within the last call's tags, and the token at which they open. Bare JSON is the whole turn."""
    closing = re.search(r"</(\w+)>\W*\Z", turn.text[-200:])
    start = max(turn.text.rfind(f"<{closing[1]}>"), 0) if closing else 0
    return (closing and last_tagged(turn.text, closing[1])) or turn.text, turn.token_at(start)
