"""Ways to join rewards besides `+`, `-` and `*`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_llm.data import Example
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.rewards.base import OfForm, Reward, combined, hosted, jitted
from jaxrl_llm.rewards.hosted import Completion, Hosted, Progress, cell
from jaxrl_llm.types import Score
from jaxrl_llm.verifiers.answers import structured


def zero() -> Reward:
    """Jitted: 0 for every response. It is for an algorithm that makes its own reward, or needs none."""
    return jitted(lambda rollout: jnp.zeros(rollout.length.shape), "zero")


def column(name: str, index: int | None = None) -> Reward:
    """Host: the number in a row's column, or at `index` of the list there."""

    def number(example: Example) -> float | None:
        try:
            value = cell(example, name) if index is None else structured(cell(example, name))[index]
            return None if value is None else float(value)
        except (TypeError, ValueError, LookupError):
            wanted = "a number" if index is None else f"a list of {index + 1} numbers or more"
            raise UserError(f"{example.place}: '{name}' must be {wanted}.") from None

    source = Hosted(lambda completions, _: [number(x.example) for x in completions], needs=(name,), rehearses=True)
    return hosted(name if index is None else f"{name}_{index}", source)


def gated(*tiers: Reward, at: float | Sequence[float] = 1.0) -> Reward:
    """G-RA's sum, in which each reward counts only if all those before it reach their gate `at`.

    P-GRPO's reward is `gated(correct, reasoning) + format`. Behind a closed gate an unscored reward does no harm.
    """
    gates = [at] * (len(tiers) - 1) if isinstance(at, int | float) else list(at)
    require(
        len(tiers) > 1 and len(gates) == len(tiers) - 1, "Give two rewards or more, and a gate for all but the last."
    )

    def total(*scores: Score) -> Score:
        found = scores[-1]
        for score, gate in zip(scores[-2::-1], gates[::-1], strict=True):
            is_open = score.value >= gate
            found = Score.of(score.value + is_open * found.value, score.valid & (found.valid | ~is_open))
        return found

    return combined(total, *tiers)


def where_scored(*rewards: Reward) -> Reward:
    """The sum of rewards as TRL takes it: of those that score a response. It is unscored only if none does."""

    def total(*scores: Score) -> Score:
        return Score.of(sum(x.value for x in scores), functools.reduce(jnp.logical_or, (x.valid for x in scores)))

    def outcome(components: Mapping[str, Score]) -> Score:
        found = [x.outcome(components) for x in sorted(rewards, key=lambda x: isinstance(x.outcome, OfForm))]
        return functools.reduce(lambda a, b: Score(jnp.where(a.valid, a.value, b.value), a.valid | b.valid), found)

    return replace(combined(total, *rewards), outcome=outcome)


def par(reward: Reward, references: str = "reference_rewards", count: int = 1, sharpness: float = 1.0) -> Reward:
    """PAR: the mean of sigmoid(sharpness (reward - r)) over the first `count` rewards r in the column `references`.

    Those are of the starting policy's responses, scored beforehand. From "Reward Shaping to Mitigate Reward Hacking".
    """
    require(count >= 1, f"PAR needs at least 1 reference, not {count}.")

    def total(own: Score, *others: Score) -> Score:
        value = sum(jax.nn.sigmoid(sharpness * (own.value - other.value)) for other in others) / count
        return Score.of(value, functools.reduce(jnp.logical_and, (x.valid for x in others), own.valid))

    return combined(total, reward, *(column(references, index) for index in range(count)))


def routed(routes: Mapping[str, Reward], by: str = "data_source") -> Reward:
    """Each row gets the reward that its column `by` names; the route "*" takes all others.

    A host reward runs on its own rows alone, and is logged for those.
    """
    names = [str(name) for name in routes]
    require(bool(names), "Give at least one route.")

    def route(example: Example) -> int:
        value = str(cell(example, by))
        require(
            value in names or "*" in names,
            f"{example.place}: no reward is routed to the {by} '{value}', only to {names}. Add it, or a route '*'.",
        )
        return names.index(value if value in names else "*")

    def routes_of(completions: Sequence[Completion], progress: Progress) -> list[Any]:
        return [route(x.example) for x in completions]

    def restricted(index: int, reward: Reward) -> Reward:
        def narrow(part: Hosted) -> Hosted:
            return replace(part, applies=lambda x: route(x) == index and (part.applies is None or part.applies(x)))

        named = reward.renamed(lambda name: f"{names[index]}/{name}")
        on_host, text_versions = (
            {name: narrow(part) for name, part in kind.items()} for kind in (named.on_host, named.text_versions)
        )
        return replace(named, on_host=on_host, text_versions=text_versions)

    def select(chosen: Score, *scores: Score) -> Score:
        taken = [chosen.value == index for index in range(len(scores))]
        return Score.of(
            jnp.select(taken, [x.value for x in scores]), jnp.select(taken, [x.valid for x in scores], False)
        )

    # `applies` makes the check visit every row, so that one without a route is found before the model loads.
    router = hosted("route", Hosted(routes_of, applies=lambda example: route(example) >= 0))
    parts = [router, *(restricted(index, reward) for index, reward in enumerate(routes.values()))]
    return replace(combined(select, *parts), outcome=lambda found: select(*(x.outcome(found) for x in parts)))
