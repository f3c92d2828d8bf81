"""Curricula that go by each row's own pass rate."""

from collections.abc import Callable

import numpy as np

from jaxrl_llm.calls import recorded
from jaxrl_llm.curricula.base import Curriculum, Examiner, Results, State
from jaxrl_llm.curricula.syllabus import Syllabus
from jaxrl_llm.errors import require


@recorded
def by_pass_rate(weight: Callable[[np.ndarray], np.ndarray], floor: float = 0.02, rate: float = 0.5) -> Curriculum:
    """A curriculum that draws each row in proportion to max(weight(its pass rate), floor), or to 1 until it has been
    seen.

    p is its first group's pass rate, and moves `rate` of the way to each later one's. So it costs no samples, but
    acts only from a row's second draw. The floor gives a row that has been set aside another chance.
    """
    require(floor >= 0 and 0 < rate <= 1, f"Give a floor of 0 or more and a rate in (0, 1], not {floor} and {rate}.")

    def weights(rates: State) -> np.ndarray:
        found = np.where(np.isnan(rates), 1.0, np.maximum(weight(np.nan_to_num(rates)), floor)).astype(np.float64)
        return found if found.any() else np.ones_like(found)

    def choose(rates: State, syllabus: Syllabus, draw: int) -> np.ndarray:
        chances = weights(rates)
        repeats = int(np.count_nonzero(chances)) < syllabus.count
        return syllabus.random(draw).choice(len(chances), syllabus.count, repeats, chances / chances.sum())

    def observe(rates: State, syllabus: Syllabus, results: Results) -> State:
        rates = rates.copy()
        for row, found in zip(results.rows, results.pass_rates, strict=True):
            rates[row] = found if np.isnan(rates[row]) else rates[row] + rate * (found - rates[row])
        return rates

    def metrics(rates: State, syllabus: Syllabus) -> dict[str, float]:
        return {"seen": np.mean(~np.isnan(rates)), "mean_weight": weights(rates).mean()}

    return Curriculum(lambda syllabus: np.full(len(syllabus), np.nan, np.float32), choose, observe, metrics=metrics)


@recorded
def difficulty_filter(low: float = 0.1, high: float = 0.9, floor: float = 0.02) -> Curriculum:
    """A curriculum that favours the rows whose pass rate is from `low` to `high`. It is `by_pass_rate` with the weight
    1 for those.
    """
    require(0 <= low <= high <= 1, f"Pass rates need 0 <= low <= high <= 1, but they are {low} and {high}.")
    return by_pass_rate(lambda rates: (rates >= low - 1e-6) & (rates <= high + 1e-6), floor)


@recorded
def prioritised(floor: float = 0.02) -> Curriculum:
    """Kimi k1.5's curriculum: draws each row in proportion to 1 - its pass rate."""
    return by_pass_rate(lambda rates: 1 - rates, floor)


@recorded
def hard_set(pool: int = 256, keep: float = 0.5, phase: int = 32, fewest: int = 32) -> Curriculum:
    """DRIVE's curriculum: measures a `pool` of rows, or all for 0, and trains on the share `keep` with the lowest pass
    rates.

    After each `phase` of steps the set shrinks by that share again, going by the latest rates, down to `fewest`.
    """
    require(
        pool >= 0 and 0 < keep <= 1 and phase >= 1 and fewest >= 1,
        f"Give pool >= 0, keep in (0, 1], phase >= 1 and fewest >= 1, not {pool}, {keep}, {phase} and {fewest}.",
    )

    def init(syllabus: Syllabus) -> State:
        rows = np.unique(syllabus.dataset.indices(0, pool, syllabus.seed)) if pool else np.arange(len(syllabus))
        return {"rows": rows, "rates": np.full(len(rows), np.nan, np.float32), "size": np.int32(len(rows))}

    def measure(state: State, syllabus: Syllabus, examiner: Examiner) -> State:
        if examiner.step % phase:
            return state
        rates = state["rates"] if examiner.step else examiner.pass_rates(syllabus.examples(state["rows"]))
        size, order = int(state["size"]), np.arange(len(rates))
        order[:size] = np.argsort(rates[:size], kind="stable")  # Rows that were never scored come last.
        size = min(max(int(np.ceil(keep * size)), fewest), size)
        return {"rows": state["rows"][order], "rates": rates[order], "size": np.int32(size)}

    def choose(state: State, syllabus: Syllabus, draw: int) -> np.ndarray:
        return np.resize(syllabus.random(draw).permutation(state["rows"][: state["size"]]), syllabus.count)

    def observe(state: State, syllabus: Syllabus, results: Results) -> State:
        rates, latest = state["rates"].copy(), dict(zip(results.rows.tolist(), results.pass_rates, strict=True))
        for place in np.flatnonzero(np.isin(state["rows"], results.rows)):
            rates[place] = latest[state["rows"][place]]
        return state | {"rates": rates}

    return Curriculum(init, choose, observe, measure, lambda state, syllabus: {"size": state["size"]})
