"""What an evaluation's answers say of one model, and of two on the same prompts."""

import collections
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data import Example
from jaxrl_llm.data.attachments import named
from jaxrl_llm.errors import require
from jaxrl_llm.evaluate.accuracy import Answer, Evaluation
from jaxrl_llm.evaluate.estimates import best_of_n, estimate, majority, pass_at_k
from jaxrl_llm.evaluate.leaks import content_of
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.verifiers.reader import answer_part, final_answer, last_box

_LENGTH_BUCKETS = 10
_LONGEST_GRAM = 3

Group = Sequence[Answer]


def scores(evaluation: Evaluation, by: str = "data_source") -> dict[str, Any]:
    """An evaluation's figures, as JSON: each measure's `Estimate`, overall and for each value of the column `by`, and
    the samples' diversity.
    """
    measures, answers = _measures(evaluation), evaluation.answers
    return {
        "prompts": len(evaluation.groups),
        "samples": evaluation.samples,
        "unscored": sum(math.isnan(x.outcome) for x in answers),
        "reward": _mean(x.reward for x in answers),
        "length": _mean(x.length for x in answers),
        "truncated": _mean(x.is_truncated for x in answers),
        "reward_length_correlation": _correlation(evaluation.groups),
        "diversity": _diversity(evaluation.groups),
        **_estimates(measures, evaluation, by, 0.0),
    }


def compare(first: Evaluation, second: Evaluation, by: str = "data_source") -> dict[str, Any]:
    """Compares two evaluations, as JSON: `second` less `first`, paired by prompt; the problems that only one ever
    solves; and how much of the gap goes with length.
    """
    asked = [[group[0].example.prompt for group in x.groups] for x in (first, second)]
    require(asked[0] == asked[1], "The two evaluations have different prompts, so they cannot be paired.")
    before, after = _measures(first), _measures(second)
    pairs = list(zip(before["accuracy"], after["accuracy"], second.groups, strict=True))

    def problems(wanted: Callable[[float, float], bool]) -> list[dict[str, Any]]:
        chosen = ((a, b, group[0].example) for a, b, group in pairs if wanted(a, b))
        return [{"place": x.place, "prompt": named(x.prompt), "before": a, "after": b} for a, b, x in chosen]

    return {
        **_estimates({name: after[name] - before[name] for name in before if name in after}, second, by, -1.0),
        "gained": problems(lambda a, b: a == 0 < b),
        "lost": problems(lambda a, b: b == 0 < a),
        "both": len(problems(lambda a, b: a > 0 and b > 0)),
        "neither": len(problems(lambda a, b: a == b == 0)),
        "reward_gain": _gain(first.answers, second.answers),
    }


def _measures(evaluation: Evaluation) -> dict[str, np.ndarray]:
    """By name, a number for each prompt. Unscored samples are left out."""
    groups = [[x for x in group if not math.isnan(x.outcome)] for group in evaluation.groups]
    samples, found = evaluation.samples, dict[str, Any]()
    sizes = sorted({*(2**n for n in range(1, samples.bit_length())), samples} - {1})

    def right(group: Group) -> list[bool]:
        return [x.outcome >= 1 for x in group]

    found["accuracy"] = [pass_at_k(right(group), 1) for group in groups]
    found |= {f"pass@{k}": [pass_at_k(right(group), k) for group in groups] for k in sizes}
    if samples > 2:
        found[f"majority@{samples}"] = [majority(right(group), list(map(_vote, group))) for group in groups]
    if any(x.reward != x.outcome for group in groups for x in group):  # Or else the best of n is pass@n.
        rewards = [np.nan_to_num([x.reward for x in group], nan=-math.inf).tolist() for group in groups]
        found |= {
            f"best_of_{n}": [best_of_n(right(x), y, n) for x, y in zip(groups, rewards, strict=True)] for n in sizes
        }
    return {name: np.array(values, float) for name, values in found.items()}


def _estimates(measures: dict[str, np.ndarray], evaluation: Evaluation, by: str, lowest: float) -> dict[str, Any]:
    def among(chosen: Any) -> dict[str, Any]:
        return {name: estimate(_once(x[chosen], problems[chosen]), lowest)._asdict() for name, x in measures.items()}

    numbers: dict[object, int] = {}
    keys = (_problem(group[0].example) for group in evaluation.groups)
    problems = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    sources = np.array([str(cell(group[0].example, by)) for group in evaluation.groups])
    names = sorted(set(sources.tolist()))
    return {"all": among(slice(None)), "by": {x: among(sources == x) for x in names if len(names) > 1}}


def _problem(example: Example) -> object:
    prompt = example.prompt
    context = [] if isinstance(prompt, str) else [x.get("content") for x in prompt if x["role"] != "user"]
    return content_of(example), *context, example.answer


def _once(values: np.ndarray, problems: np.ndarray) -> np.ndarray:
    """The mean for each problem. Rows that repeat one are no new evidence of how other problems would go."""
    is_scored = ~np.isnan(values)
    counts = np.bincount(problems[is_scored])
    return np.bincount(problems[is_scored], values[is_scored])[counts > 0] / counts[counts > 0]


def _vote(answer: Answer) -> str:
    """The final answer, in a form that its other spellings share. The gold only says whether to look for a number."""
    text, is_numeric = (
        answer_part(answer.completion),
        not re.search(r"[^\W\d]{2}", re.sub(r"\\\w+", "", answer.example.answer or "no")),
    )
    said = " ".join((final_answer(answer.completion) if is_numeric else last_box(text) or text).casefold().split())
    try:
        return repr(float(said.strip("$. ").replace(",", "")))
    except ValueError:
        return said.rstrip(".")


def _diversity(groups: Sequence[Group]) -> dict[str, float]:
    def distinct(answers: Iterable[Answer]) -> float:
        texts = [x.completion.split() for x in answers]
        grams = (
            [tuple(x[i : i + n]) for x in texts for i in range(len(x) - n + 1)] for n in range(1, _LONGEST_GRAM + 1)
        )
        return _mean(len(set(found)) / len(found) for found in grams if found)

    def entropy(group: Group) -> float:
        shares = np.array(list(collections.Counter(map(_vote, group)).values())) / len(group)
        return float(np.sum(shares * np.log(1 / shares)))

    found = {
        "token_entropy": _mean(-x.logprob for group in groups for x in group),
        "distinct_across_prompts": distinct(group[0] for group in groups),
    }
    within = {"distinct_within_prompts": distinct, "answer_entropy": entropy} if len(groups[0]) > 1 else {}
    return found | {name: _mean(map(measure, groups)) for name, measure in within.items()}


def _correlation(groups: Sequence[Group]) -> float:
    """Pearson's of reward and length, among the samples of one prompt if there are several."""
    tables = [np.array([(x.reward, x.length) for x in group if not math.isnan(x.reward)]) for group in groups]
    rows = [x - x.mean(axis=0) * (len(groups[0]) > 1) for x in tables if len(x)]
    pairs = np.concatenate(rows) if rows else np.zeros((1, 2))
    return float(np.asarray(np.corrcoef(pairs.T))[0, 1]) if pairs.std(axis=0).min() > 1e-9 else math.nan


def _gain(first: Group, second: Group) -> dict[str, float]:
    """As in "A Long Way to Go" (Singhal et al. 2023): the gain among responses of about one length is not length's.

    `overlap` is the share of the responses whose length both models reach. If it is small, the split means little.
    """
    sides = [np.array([(x.reward, x.length) for x in side if not math.isnan(x.reward)]) for side in (first, second)]
    if not all(map(len, sides)):
        return dict.fromkeys(["total", "at_equal_length", "share_from_length", "overlap"], math.nan)
    lengths = np.concatenate(sides)[:, 1]
    edges = np.unique(np.quantile(lengths, np.linspace(0, 1, _LENGTH_BUCKETS + 1)[1:-1], method="lower"))
    buckets = [[x[np.searchsorted(edges, x[:, 1]) == n, 0] for x in sides] for n in range(len(edges) + 1)]
    shared = [(b.mean() - a.mean(), len(a) + len(b)) for a, b in buckets if len(a) and len(b)]
    total, count = float(sides[1][:, 0].mean() - sides[0][:, 0].mean()), sum(size for _, size in shared)
    equal = float(sum(gain * size for gain, size in shared) / count) if count else math.nan
    share = 1 - equal / total if abs(total) > 1e-9 else math.nan
    return {"total": total, "at_equal_length": equal, "share_from_length": share, "overlap": count / len(lengths)}


def _mean(values: Iterable[float]) -> float:
    found = [x for x in values if not math.isnan(x)]
    return float(np.mean(found)) if found else math.nan
