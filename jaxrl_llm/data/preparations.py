"""Methods' changes to the examples themselves: `preparation(training, evaluation) -> (training, evaluation)`."""

import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from jaxrl_llm.calls import recorded
from jaxrl_llm.data.disk_list import spool
from jaxrl_llm.data.examples import Example, Response, Transcript
from jaxrl_llm.data.messages import Messages, is_prefilled
from jaxrl_llm.data.responses import SCORE, with_responses
from jaxrl_llm.errors import UserError, require, unknown

__all__ = ["attempts_shown", "by_score_gap", "preference_shares", "rewards_in_context"]

Examples: TypeAlias = Sequence[Example]
Preparation: TypeAlias = Callable[[Examples, Examples], tuple[Examples, Examples]]

_ATTEMPTS = (
    "\n\nOne attempt was right:\n{right}\n\nOne was wrong:\n{wrong}\n\n"
    "Write one careful solution of your own, without mentioning them."
)
_log = logging.getLogger(__name__)


@recorded
def by_score_gap(low: float = 0.0, high: float = math.inf, score: str = SCORE) -> Preparation:
    """Keeps the rows in which the highest and the lowest `score` differ by at least `low`, and by less than `high`."""

    def gap(example: Example) -> float:
        values = [_score(example, response, score) for response in _responses(example)]
        return max(values) - min(values)

    def prepare(training: Examples, evaluation: Examples) -> tuple[Examples, Examples]:
        kept = spool(example for example in training if low <= gap(example) < high)
        return _reported(kept, training, f"have a gap in '{score}' from {low} to below {high}"), evaluation

    return prepare


@recorded
def attempts_shown(template: str = _ATTEMPTS, model: str = "teacher") -> Preparation:
    """SSB: after the prompt, `model` also sees the row's best and worst response, at `{right}` and `{wrong}`."""

    def prepare(training: Examples, evaluation: Examples) -> tuple[Examples, Examples]:
        kept = []
        for example in map(with_responses, training):
            ranked = sorted((x for x in example.responses or () if not math.isnan(x.reward)), key=lambda x: x.reward)
            if ranked and ranked[0].reward < ranked[-1].reward:
                texts = {"right": response_text(ranked[-1]), "wrong": response_text(ranked[0])}
                kept.append(replace(example, contexts={model: extended(example.prompt, template.format(**texts))}))
        return _reported(kept, training, "have a better and a worse response"), evaluation

    return prepare


@recorded
def rewards_in_context(preference: Mapping[str, float] | None = None, norm: str = "max") -> Preparation:
    """RiC: each response becomes a demonstration whose prompt ends with its standardised scores, as ` <score> 1.3`.

    Evaluation prompts ask for what `preference_shares` makes of `preference`, which by default weighs all alike.
    """
    preference_shares(preference or {SCORE: 1.0}, norm)

    def prepare(training: Examples, evaluation: Examples) -> tuple[Examples, Examples]:
        pairs = [(example, response) for example in map(with_responses, training) for response in _responses(example)]
        names = sorted(preference or {name for _, response in pairs for name in response.scores} or [SCORE])
        columns, wanted = {}, {}
        for name, share in preference_shares(preference or dict.fromkeys(names, 1.0), norm).items():
            values = [_score(*pair, name) for pair in pairs]
            mean, spread = statistics.fmean(values), statistics.pstdev(values) or 1.0
            found = columns[name] = [(value - mean) / spread for value in values]
            wanted[name] = min(found) + share * (max(found) - min(found))
            _log.info("The score '%s' runs from %.1f to %.1f in the prompts.", name, min(found), max(found))

        def asking(example: Example, scores: Mapping[str, float]) -> Example:
            tags = "".join(f" <{name}> {scores[name]:z.1f}" for name in names)
            return replace(example, prompt=extended(example.prompt, tags))

        shown = [
            replace(
                asking(example, {name: columns[name][i] for name in names}),
                responses=(replace(x, is_demonstration=True),),
            )
            for i, (example, x) in enumerate(pairs)
        ]
        return shown, [asking(example, wanted) for example in evaluation]

    return prepare


def preference_shares(preference: Mapping[str, float], norm: str = "max") -> dict[str, float]:
    """How far to ask for each score, from its lowest (0) to its highest (1), given weights w, scaled to sum to 1.

    "linear" gives w, "l2" w / |w|, and "max" 1 for the first largest weight and min(K w, 1) for the other of the K.
    """
    if norm not in ("linear", "l2", "max"):
        raise unknown("norm", norm, ("linear", "l2", "max"))
    total = sum(preference.values())
    require(total > 0 and min(preference.values()) >= 0, f"Preferences must be 0 or more, and not all 0: {preference}.")
    scale = {"linear": total, "l2": math.hypot(*preference.values()), "max": total / len(preference)}[norm]
    return {name: min(weight / scale, 1.0) for name, weight in preference.items()}


def _responses(example: Example) -> tuple[Response, ...]:
    responses = with_responses(example).responses
    if not responses:
        raise UserError(f"{example.place}: this method needs scored responses, but the row has none. Add them.")
    return responses


def _score(example: Example, response: Response, name: str) -> float:
    require(
        name in response.scores,
        f"{example.place}: a response has no '{name}'. Give 'score_chosen' and 'score_rejected', or a 'reward'.",
    )
    return response.scores[name]


def response_text(response: Response) -> str:
    assert not isinstance(response.content, Transcript)
    return response.content if isinstance(response.content, str) else response.content[-1].get("content") or ""


def extended(prompt: str | Messages, text: str) -> str | Messages:
    if isinstance(prompt, str):
        return prompt + text
    if is_prefilled(prompt) and len(prompt) > 1:
        return [*extended(prompt[:-1], text), prompt[-1]]
    return [*prompt[:-1], prompt[-1] | {"content": (prompt[-1].get("content") or "") + text}]


def _reported(kept: Examples, rows: Examples, condition: str) -> Examples:
    require(bool(kept), f"None of the {len(rows)} rows {condition}, so there is nothing to train on.")
    _log.info("%d of %d rows %s, and are trained on.", len(kept), len(rows), condition)
    return kept
