"""Fixed shares for the categories, and MoDoMoDo's way to choose them from pilot runs."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxrl_llm.calls import recorded
from jaxrl_llm.curricula.base import Curriculum, State
from jaxrl_llm.curricula.syllabus import Syllabus
from jaxrl_llm.errors import require, unknown

_CANDIDATES = 10_000


@recorded
def fixed_mixture(weights: Mapping[str, float] | None = None, by: str = "") -> Curriculum:
    """A curriculum that draws categories by their `weights`, by default all alike. One that is not named is never
    drawn.
    """

    def shares(names: tuple[str, ...]) -> np.ndarray:
        given = dict.fromkeys(names, 1.0) if weights is None else {str(name): x for name, x in weights.items()}
        for name in given.keys() - names:
            raise unknown("category", name, names)
        found = np.array([given.get(name, 0.0) for name in names])
        is_valid = bool(found.min() >= 0 and 0 < found.sum() < np.inf)
        require(is_valid, f"Weights must be 0 or more, and not all 0: {weights}.")
        return found

    return _mixture(by, shares)


@recorded
def pilot_mixture(number: int = 0, by: str = "") -> Curriculum:
    """A curriculum for one of MoDoMoDo's pilot runs: the fixed mixture of categories with this `number`."""

    def shares(names: tuple[str, ...]) -> np.ndarray:
        count = len(known := pilots(len(names)))
        require(0 <= number < count, f"{len(names)} categories have the pilots 0 to {count - 1}, not {number}.")
        return known[number]

    return _mixture(by, shares)


@recorded
def predicted_mixture(scores: Sequence[float], by: str = "", ridge: float = 1e-3) -> Curriculum:
    """MoDoMoDo's curriculum: the mixture that is predicted to be best, from the held-out `scores` that the runs with
    `pilot_mixture` reached, in their order.
    """

    def shares(names: tuple[str, ...]) -> np.ndarray:
        count = len(known := pilots(len(names)))
        require(
            len(scores) == count, f"{len(names)} categories have {count} pilots, but there are {len(scores)} scores."
        )
        return best_mixture(known, np.array(scores, float), ridge)

    return _mixture(by, shares)


def pilots(count: int) -> np.ndarray:
    """For `count` categories: all alike, each alone, and all but each. With two, the last kind would repeat those."""
    require(count >= 2, "A mixture needs at least 2 categories, but the data has 1. Choose another column as `by`.")
    alone = np.eye(count)
    return np.concatenate([np.full((1, count), 1 / count), alone, *[(1 - alone) / (count - 1)] * (count > 2)])


def best_mixture(mixtures: np.ndarray, scores: np.ndarray, ridge: float = 1e-3) -> np.ndarray:
    """Fits score = b + a w + w C w to the `mixtures` w, and gives the best of those and 10,000 random ones by that.

    Few pilots cannot determine C, so a and C have a `ridge` penalty.
    """
    require(
        ridge > 0 and bool(np.isfinite(scores).all()), f"Give finite scores and a ridge above 0: {scores}, {ridge}."
    )

    def kernel(others: np.ndarray) -> np.ndarray:
        products = others @ mixtures.T
        return products + products**2

    ones = np.ones((len(scores), 1))
    system = np.block([[kernel(mixtures) + ridge * np.eye(len(scores)), ones], [ones.T, np.zeros((1, 1))]])
    weights = np.linalg.solve(system, np.append(scores, 0))[:-1]
    candidates = np.concatenate([mixtures, np.random.RandomState(0).dirichlet(np.ones(mixtures.shape[1]), _CANDIDATES)])
    return candidates[np.argmax((kernel(candidates) @ weights).round(9))]


def _mixture(by: str, shares: Callable[[tuple[str, ...]], np.ndarray]) -> Curriculum:
    def choose(state: State, syllabus: Syllabus, draw: int) -> np.ndarray:
        return syllabus.categories(by).drawn(state, syllabus.count, syllabus.random(draw))

    return Curriculum(
        lambda syllabus: shares(syllabus.categories(by).names),
        choose,
        metrics=lambda state, syllabus: syllabus.categories(by).shares(state),
    )
