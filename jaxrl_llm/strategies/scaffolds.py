"""Guidance from a row's `rubric`, which is laid out as `judges.rubric` reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from scipy.special import expit

from jaxrl_llm.calls import recorded
from jaxrl_llm.chat import sharing
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.data.disk_list import spool
from jaxrl_llm.data.preparations import Examples, Preparation
from jaxrl_llm.errors import require
from jaxrl_llm.judges import Criterion, Judge, questions
from jaxrl_llm.judges.lifting import make_judge
from jaxrl_llm.judges.rubrics import criteria_of
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.rollout import Episode
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.strategies.hints import Hint, checked
from jaxrl_llm.verifiers.answers import structured
from jaxrl_llm.verifiers.reader import after_thinking

_SCAFFOLD = "\n\nKeep these in mind, without mentioning them:\n{criteria}"
_REVISE = "\n\nAn earlier attempt:\n{attempt}\n\nIt fell short of these:\n{criteria}\n\nWrite a better one."
_OF_ANY_SOLUTION = ("It shows the steps that lead to its answer.", "It states one final answer clearly.")


@recorded
def with_rubrics() -> Preparation:
    """A row without a `rubric` gets one from its gold answer, and each gets the column `facts`.

    That has the criteria whose `kind` is "factual", or all of them if none is.
    """

    def completed(example: Example) -> Example:
        rubric = structured(cell(example, "rubric"))
        if not rubric:
            require(bool(example.answer), f"{example.place}: this method needs a 'rubric' or an 'answer'. Add one.")
            rubric = [{"text": f"Its answer is {example.answer}.", "weight": 3, "kind": "factual"}, *_OF_ANY_SOLUTION]
        listed = rubric if isinstance(rubric, list) else [rubric]
        facts = [x for x in listed if isinstance(x, Mapping) and x.get("kind") == "factual"]
        return replace(example, columns={"facts": facts or listed, **example.columns, "rubric": listed})

    def prepare(training: Examples, evaluation: Examples) -> tuple[Examples, Examples]:
        return spool(map(completed, training)), spool(map(completed, evaluation))

    return prepare


@recorded
def rubric_scaffold(
    horizon: int = 500, midpoint: float = 0.2, steepness: float = 125.0, template: str = _SCAFFOLD
) -> Strategy:
    """RuscaRL's strategy. Episode i of G is guided by round(K u) of the K criteria, drawn at random.

    u = (G - 1 - i) / (G - 1) * sigmoid(-steepness (z - midpoint)), where z runs from 0 to 1 over `horizon` steps.
    """
    checked(template, "criteria")
    require(horizon >= 2, f"The horizon must be at least 2 steps, but it is {horizon}.")

    @strategy(group_size=2)
    def scaffold(game: Game) -> Groups:
        size, left = game.group_size, expit(-steepness * (game.step / (horizon - 1) - midpoint))

        def advice(criteria: list[Criterion], place: int) -> str:
            shown = game.random.sample(criteria, round(len(criteria) * left * (size - 1 - place) / (size - 1)))
            return template.format(criteria=_listed(shown)) if shown else ""

        texts = [advice(criteria, place) for criteria in map(_rubric, game.starts) for place in range(size)]
        played = game.guided([x for x in game.starts for _ in range(size)], texts)
        return [played[first : first + size] for first in range(0, len(played), size)]

    return scaffold


@recorded
def unmet_criteria(model: Judge | Named = None, template: str = _REVISE, **settings: Any) -> Hint:
    """RGR-GRPO's critique: the `{attempt}`, and the `{criteria}` on which a judge with these `settings` faults it."""
    judge = make_judge(model, settings)
    checked(template, "attempt", "criteria")

    def judged(attempts: list[Episode]) -> list[Any]:
        cases = ((x.source.prompt, after_thinking(x.text).strip(), _rubric(x)) for x in attempts)
        return judge.all_values(
            [[questions.criterion(x, text, y.text, y.tiers) for y in own] for x, text, own in cases]
        )

    def one(attempt: Episode, met: Sequence[float] | None) -> str:
        unmet = [x for x, value in zip(_rubric(attempt), met or (), strict=False) if (value > 0.5) == (x.weight < 0)]
        return template.format(attempt=attempt.transcript, criteria=_listed(unmet)) if unmet else ""

    return lambda attempts: list(map(one, attempts, sharing.shared_out(judged, attempts)))


def _rubric(episode: Episode) -> list[Criterion]:
    found = criteria_of(cell(episode.example, "rubric"), f"{episode.example.place}: 'rubric'")
    require(bool(found), f"{episode.example.place} has no 'rubric'. Add one, or set examples=with_rubrics.")
    return found


def _listed(criteria: Sequence[Criterion]) -> str:
    return "\n".join(f"- {'Avoid this: ' * (x.weight < 0)}{x.text}" for x in criteria)
