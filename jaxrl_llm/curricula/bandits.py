"""Curricula that draw most from the categories whose responses have the largest advantages.

Those are the `Results`' own z-scores, whatever the algorithm's advantage is. For rewards of 0 and 1, a group's mean
|A| is 2 sqrt(p (1 - p)), so it is 0 for prompts that are always or never solved.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import softmax

from jaxrl_llm.calls import recorded
from jaxrl_llm.curricula.base import Curriculum, Results, State
from jaxrl_llm.curricula.syllabus import Syllabus
from jaxrl_llm.errors import require


@recorded
def value_bandit(by: str = "", rate: float = 0.5, temperature: float = 0.4) -> Curriculum:
    """SEC's curriculum: a bandit that draws categories by softmax(Q / temperature). After a step, the Q of each
    category in it moves `rate` of the way to its responses' mean absolute advantage. All start at 0.
    """
    require(0 < rate <= 1, f"The bandit's rate must be above 0 and at most 1, but it is {rate}.")

    def observe(values: State, syllabus: Syllabus, results: Results) -> State:
        values = values.copy()
        for category, sizes in _sizes(syllabus, by, results):
            values[category] += rate * (sizes.mean() - values[category])
        return values

    return _bandit(by, temperature, lambda count: np.zeros(count, np.float32), observe, lambda values: values)


@recorded
def confidence_bandit(by: str = "", window: int = 300, temperature: float = 0.1) -> Curriculum:
    """DUMP's curriculum: a bandit that draws categories by softmax((m + sqrt(2 ln(N + 1) / (n + 1))) / temperature).

    n is how many responses a category has had, m the mean |A| of the latest `window`, and N the sum of all n.
    """
    require(window >= 1, f"The window must hold at least 1 response, not {window}.")

    def init(count: int) -> State:
        return {"latest": np.zeros((count, window), np.float32), "seen": np.zeros(count, np.int32)}

    def observe(state: State, syllabus: Syllabus, results: Results) -> State:
        latest, seen = state["latest"].copy(), state["seen"].copy()
        for category, sizes in _sizes(syllabus, by, results):
            latest[category] = np.concatenate([latest[category], sizes])[-window:]
            seen[category] += len(sizes)
        return {"latest": latest, "seen": seen}

    def scores(state: State) -> np.ndarray:
        seen = state["seen"].astype(np.float64)
        means = state["latest"].sum(axis=1) / seen.clip(1, window)
        return means + np.sqrt(2 * np.log(max(seen.sum(), 1) + 1) / (seen + 1))

    return _bandit(by, temperature, init, observe, scores)


def _bandit(
    by: str,
    temperature: float,
    init: Callable[[int], State],
    observe: Callable[[State, Syllabus, Results], State],
    scores: Callable[[State], np.ndarray],
) -> Curriculum:
    require(temperature > 0, f"The bandit's temperature must be above 0, but it is {temperature}.")

    def chances(state: State) -> np.ndarray:
        return softmax(scores(state).astype(np.float64) / temperature)

    return Curriculum(
        lambda syllabus: init(len(syllabus.categories(by).names)),
        lambda state, syllabus, draw: syllabus.categories(by).drawn(
            chances(state), syllabus.count, syllabus.random(draw)
        ),
        observe,
        metrics=lambda state, syllabus: syllabus.categories(by).shares(chances(state)),
    )


def _sizes(syllabus: Syllabus, by: str, results: Results) -> Iterator[tuple[int, np.ndarray]]:
    """Each category in `results`, with the |A| of its scored responses."""
    categories, sizes = syllabus.categories(by).of_row[results.rows], np.abs(results.advantages)
    for category in np.unique(categories):
        own = sizes[categories == category]
        yield category, own[~np.isnan(own)]
