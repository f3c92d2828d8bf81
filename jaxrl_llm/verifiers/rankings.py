"""Rewards for ranking documents, which are numbered from 1."""

import bisect
import math
import re
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.errors import require
from jaxrl_llm.verifiers.answers import Grade, numbers_in, structured
from jaxrl_llm.verifiers.reader import answer_part, has_blocks


def reason_rank(completion: str, answer: Any, relevant: Any, *, k: int = 10) -> Grade:
    """ReasonRank: NDCG@k + 0.2 Recall@k + 0.1 RBO, for an answer like "[2] > [3] > [1]".

    `answer` is the gold order and `relevant` the relevant ids. RBO is the plain mean of the overlaps at all depths.
    Without think and answer blocks it is -1, and for a list that is no permutation 0.
    """
    gold, wanted = _numbers(answer), _numbers(relevant)
    if not gold or not wanted:
        return None
    order, is_valid = numbers_in(answer_part(completion)), has_blocks(completion, "think", "answer")
    if not is_valid or sorted(order) != sorted(gold):
        return {"reward": 0.0 if is_valid else -1.0, "correct": 0.0, "ndcg": 0.0}
    ndcg = _ndcg([float(x in wanted) for x in order], k)
    reward = ndcg + 0.2 * len({*order[:k]} & {*wanted}) / len({*wanted}) + 0.1 * _rbo(order, gold)
    return {"reward": reward, "correct": float(ndcg == 1), "ndcg": ndcg}


def group_rank(
    completion: str, answer: Any, *, k: int = 10, recall: float = 0.2, ranking: float = 0.5, distribution: float = 0.1
) -> Grade:
    """GroupRank: recall Recall@k + ranking (NDCG@k + RBO) / 2 + distribution (1 - KL(gold || said)). Unconfirmed.

    The answer scores every document from 0 to 10, as a JSON list or as `{"[1]": 7, ...}`, and so does the gold, in
    which a document above 0 is relevant. Without think and answer blocks it is -1, and for a malformed list 0.
    """
    gold = _scores(answer)
    if not gold or not any(gold):
        return None
    said, is_valid = _scores(re.sub(r"```\w*", "", answer_part(completion))), has_blocks(completion, "think", "answer")
    if not is_valid or len(said) != len(gold):
        return {"reward": 0.0 if is_valid else -1.0, "correct": 0.0, "ndcg": 0.0}
    order, best = (sorted(range(len(gold)), key=scores.__getitem__, reverse=True) for scores in (said, gold))
    p, q = ([(x + 1e-6) / (sum(scores) + 1e-6 * len(scores)) for x in scores] for scores in (gold, said))
    ndcg, found = _ndcg([gold[i] for i in order], k), sum(gold[i] > 0 for i in order[:k]) / sum(x > 0 for x in gold)
    closeness = 1 - sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))
    reward = recall * found + ranking * (ndcg + _rbo(order, best)) / 2 + distribution * closeness
    return {"reward": reward, "correct": float(ndcg == 1), "ndcg": ndcg}


def erank(
    completions: Sequence[str], relevant: Sequence[bool], reference_scores: Sequence[float]
) -> list[float | None]:
    """ERank, for all the responses to all of one query's documents, each a score from 0 to 10. Unconfirmed.

    Ranked together, a relevant document's gets 1 / its rank. Another gets -1 / the best relevant rank if it is not
    below all relevant ones, and else 1 - (its distance from the reference score)^2 / 100. Unreadable ones get -1.
    """
    said = [
        x[0] if len(x) == 1 and x[0] in range(11) else None
        for x in (numbers_in(answer_part(text)) for text in completions)
    ]
    ascending = sorted(score for score in said if score is not None)
    ranks = [0 if score is None else len(ascending) - bisect.bisect_right(ascending, score) + 1 for score in said]
    held = [rank for rank, is_relevant in zip(ranks, relevant, strict=True) if rank and is_relevant]

    def reward(score: float | None, rank: int, is_relevant: bool, reference: float) -> float:
        if score is None or is_relevant:
            return 1 / rank if rank else -1.0
        return -1 / min(held) if rank <= max(held, default=0) else 1 - (score - reference) ** 2 / 100

    return [
        reward(*row) if any(relevant) else None for row in zip(said, ranks, relevant, reference_scores, strict=True)
    ]


def _numbers(value: Any) -> list[float]:
    require(
        value is None or isinstance(value, str | int | list), f"Documents must be a list of ids, not {value!r:.60}."
    )
    return numbers_in(str(value))


def _scores(value: Any) -> list[float]:
    found = structured(value)
    if isinstance(found, dict):
        by_id = {key.strip("[] "): score for key, score in found.items()}
        found = [by_id.get(str(number)) for number in range(1, len(found) + 1)]
    return found if isinstance(found, list) and all(type(x) in (int, float) and 0 <= x <= 10 for x in found) else []


def _ndcg(gains: list[float], k: int) -> float:
    found, ideal = (
        sum(x / math.log2(rank + 2) for rank, x in enumerate(y[:k])) for y in (gains, sorted(gains, reverse=True))
    )
    return found / ideal if ideal else 0.0


def _rbo(order: Sequence[Any], gold: Sequence[Any]) -> float:
    return sum(len({*order[:depth]} & {*gold[:depth]}) / depth for depth in range(1, len(gold) + 1)) / len(gold)
