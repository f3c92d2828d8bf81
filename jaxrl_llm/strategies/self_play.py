"""Strategies in which roles set each other's tasks, or build on each other's answers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from jaxrl_llm.calls import recorded
from jaxrl_llm.data.preparations import extended
from jaxrl_llm.errors import require
from jaxrl_llm.parts import Model, traits
from jaxrl_llm.rollout import Episode, Role
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.verifiers.answers import structured
from jaxrl_llm.verifiers.reader import last_tagged
from jaxrl_llm.verifiers.text import normalise

_SOLVER, _PROPOSER, _CHECKER = Role("solver"), Role("proposer"), Role("checker", episodes=False, learns=False)
_PROPOSE = (
    'Search for facts about "{answer}". Then write a hard question that has just that answer and does not name it. '
    "Give the question as your answer."
)
_CHECK = "{passages}\n\n{question}\nAnswer from these passages, between <answer> and </answer>."
_PARTNER = Model("partner", trained=True, value_head=True)


def pass_rate(group: Sequence[Episode]) -> float:
    """Among the scored episodes; NaN if there are none."""
    verdicts = [x.outcome >= 1 for x in group if not math.isnan(x.outcome)]
    return statistics.fmean(verdicts) if verdicts else math.nan


@recorded
def propose_and_search(distractors: int = 4, rejected: float = 0.0, balanced: bool = False) -> Strategy:
    """Search Self-play's strategy. For each row's answer the "proposer" searches and writes a question for the
    "solver".

    It is accepted if the model can answer it from what the proposer found, mixed with `distractors` lines that others
    found. The proposer then earns 1 - p, or if `balanced` 4 p (1 - p), where p is the solver's pass rate. Otherwise it
    earns `rejected`, and the solver gets the row's own question.
    """
    requires = {traits.EPISODES: "its roles search. Set its `environment` to `Tools([search])`."}

    @strategy(_SOLVER, _PROPOSER, _CHECKER, requires=requires)
    def play(game: Game) -> Groups:
        proposals = game.play([game.start(x, _PROPOSER, _PROPOSE.format(answer=_target(x))) for x in game.starts])
        found = {x: _passages(x) for x in proposals}
        asked, checks = {}, []
        for x in proposals:
            question = (last_tagged(x.turns[-1].text, "answer") or "").strip()
            if question and found[x] and f" {normalise(_target(x))} " not in f" {normalise(question)} ":
                others = sorted({line for lines in found.values() for line in lines} - {*found[x]})
                shown = found[x] + game.random.sample(others, min(distractors, len(others)))
                prompt = _CHECK.format(passages="\n".join(game.random.sample(shown, len(shown))), question=question)
                asked[x] = replace(x.example, prompt=question, is_question=True)
                checks.append(game.start(x, _CHECKER, prompt, asked[x]))
        accepted = {x for x, check in zip(asked, game.score(game.play(checks)), strict=True) if check.outcome >= 1}
        pairs = zip(proposals, game.starts, strict=True)
        solved = game.groups(
            [game.start(x, _SOLVER, example=asked[x]) if x in accepted else own for x, own in pairs], scored=True
        )
        rewards = [4 * p * (1 - p) if balanced else 1 - p for p in map(pass_rate, solved)]
        return [
            *solved,
            *([x.rewarded(r if x in accepted else rejected)] for x, r in zip(proposals, rewards, strict=True)),
        ]

    return play


def _target(episode: Episode) -> str:
    """The gold, or the first of its aliases."""
    answer = structured(episode.example.answer)
    while answer and isinstance(answer, list | dict):
        answer = answer[0] if isinstance(answer, list) else answer.get("text", answer.get("target"))
    require(bool(answer), f"{episode.example.place}: the proposer needs a gold answer to aim at. Add it.")
    return str(answer)


def _passages(episode: Episode) -> list[str]:
    worked = (x for x in episode.turns if x.measures.get("calls", 0) > x.measures.get("failed_calls", 0))
    return list(dict.fromkeys(line for turn in worked for line in turn.seen.splitlines() if line.strip()))


@recorded
def pioneer_and_observer(swap_every: int = 5, partner: Model = _PARTNER) -> Strategy:
    """CORY's strategy. One of the policy and its `partner` answers, and then the other, who has seen that answer.

    Both earn the sum of the two rewards. They change places every `swap_every` steps.
    """
    require(swap_every >= 1, f"The roles can swap every 1 step or more, not every {swap_every}.")
    roles = Role("policy"), Role("partner", partner)

    @strategy(*roles)
    def play(game: Game) -> Groups:
        pioneer, observer = roles[:: -1 if game.step // swap_every % 2 else 1]
        groups = game.groups([replace(x, role=pioneer) for x in game.starts], scored=True)
        firsts = [x for group in groups for x in group]
        shown = (extended(x.source.prompt, f"\n\nAnother answer was:\n{x.text}\n\nGive your own.") for x in firsts)
        seconds = game.score(game.play([game.start(x, observer, text) for x, text in zip(firsts, shown, strict=True)]))
        total = {x: a.reward + b.reward for a, b in zip(firsts, seconds, strict=True) for x in (a, b)}
        return [[x.rewarded(total[x]) for x in group] for group in (*groups, *([x] for x in seconds))]

    return play
