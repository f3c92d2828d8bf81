"""Estimators for one prompt's samples, and intervals over prompts."""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_llm.errors import require

_Z = 1.959964


class Estimate(NamedTuple):
    """A mean over prompts, with its 95% interval. All three are NaN if there is no prompt."""

    mean: float
    low: float
    high: float
    prompts: int


def estimate(values: ArrayLike, lowest: float = 0.0) -> Estimate:
    """The mean of one value for each prompt, with its 95% interval. The values are shares from 0 to 1, or with
    `lowest=-1` paired differences. NaNs are left out.

    The interval is the normal one after adding two prompts at each end of the range, or one for differences. For zeros
    and ones that is Agresti and Coull's, and for their differences Bonett and Price's. So it never has no width.
    """
    found = np.asarray(values, float)
    found = found[~np.isnan(found)]
    if not len(found):
        return Estimate(math.nan, math.nan, math.nan, 0)
    padded = np.concatenate([found, [lowest, 1.0] * (1 if lowest else 2)])
    mean, margin = float(found.mean()), _Z * padded.std() / math.sqrt(len(padded))
    low, high = np.clip([padded.mean() - margin, padded.mean() + margin], lowest, 1).tolist()
    return Estimate(mean, min(low, mean), max(high, mean), len(found))


def pass_at_k(right: Sequence[bool], k: int) -> float:
    """The chance that k of these samples hold a right one: 1 - C(wrong, k) / C(n, k). NaN if there are fewer than k.

    It is unbiased: Chen et al. 2021, "Evaluating Large Language Models Trained on Code".
    """
    require(k >= 1, f"k must be at least 1, but it is {k}.")
    count = len(right)
    return 1 - math.comb(count - int(sum(right)), k) / math.comb(count, k) if k <= count else math.nan


def best_of_n(right: Sequence[bool], rewards: Sequence[float], n: int) -> float:
    """The chance that the best rewarded of n of these samples is right, over all such choices. Ties are drawn."""
    require(n >= 1, f"n must be at least 1, but it is {n}.")
    if n > len(right):
        return math.nan
    levels, found, below = collections.defaultdict[float, list[bool]](list), 0.0, 0
    for reward, is_right in zip(rewards, right, strict=True):
        levels[reward].append(is_right)
    for _, tied in sorted(levels.items()):
        found += (math.comb(below + len(tied), n) - math.comb(below, n)) / math.comb(len(right), n) * np.mean(tied)
        below += len(tied)
    return float(found)


def majority(right: Sequence[bool], answers: Sequence[Hashable]) -> float:
    """The chance that the most frequent answer among these samples is right. Ties are drawn, and an empty answer has no
    vote.
    """
    votes = collections.Counter(filter(None, answers))
    winners = [
        mark for mark, answer in zip(right, answers, strict=True) if answer and votes[answer] == max(votes.values())
    ]
    return float(np.mean(winners)) if winners else 0.0 if len(right) else math.nan
