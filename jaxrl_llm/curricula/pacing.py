"""Curricula that go from easy prompts to hard ones."""

import numpy as np

from jaxrl_llm.calls import recorded
from jaxrl_llm.curricula.base import Curriculum, Examiner, Results, State
from jaxrl_llm.curricula.syllabus import Syllabus
from jaxrl_llm.errors import require

_ROUND = 256  # The prompts in one of GAIN-RL's rounds.
_FEWEST_SPREADS = 7.5  # GSM8K's rows over the authors' spread.


@recorded
def promotion(by: str = "", threshold: float = 0.5, prompts: int = 64) -> Curriculum:
    """SATURN's curriculum: trains on one level at a time, from the lowest. After every `prompts` groups of a level, it
    goes on to the next if their mean pass rate is at least `threshold`.
    """
    require(
        0 <= threshold <= 1 and prompts >= 1, f"Give a threshold from 0 to 1 and prompts >= 1: {threshold, prompts}."
    )

    def at(level: int) -> State:
        return {"level": np.int32(level), "groups": np.int32(0), "passed": np.float32(0)}

    def init(syllabus: Syllabus) -> State:
        syllabus.categories(by)
        return at(0)

    def choose(state: State, syllabus: Syllabus, draw: int) -> np.ndarray:
        members = syllabus.categories(by).members[state["level"]]
        return members[syllabus.random(draw).randint(len(members), size=syllabus.count)]

    def observe(state: State, syllabus: Syllabus, results: Results) -> State:
        levels, level = syllabus.categories(by), int(state["level"])
        rates = results.pass_rates[levels.of_row[results.rows] == level]
        groups, passed = state["groups"] + len(rates), state["passed"] + rates.sum()
        if groups < prompts:
            return state | {"groups": groups, "passed": passed}
        return at(min(level + int(passed / groups >= threshold - 1e-6), len(levels.names) - 1))

    return Curriculum(init, choose, observe, metrics=lambda state, syllabus: {"level": state["level"] + 1})


@recorded
def easy_to_hard(blocks: int = 4, pool: int = 0) -> Curriculum:
    """ADCL's curriculum: measures each row's pass rate, and trains on the rows once, from the highest to the lowest, in
    `blocks`. Just before a block, its rows are measured and sorted again.

    With a `pool`, it does that for so many rows at a time, in the data's usual order, so a large set starts at once.
    """
    require(blocks >= 1 and pool >= 0, f"Give at least 1 block and a pool of 0 or more, not {blocks} and {pool}.")

    def draws_a_block(syllabus: Syllabus) -> int:
        return -(-min(pool or len(syllabus), len(syllabus)) // (blocks * syllabus.count))

    def init(syllabus: Syllabus) -> State:
        return {"order": np.zeros((blocks * draws_a_block(syllabus), syllabus.count), np.int32), "block": np.int32(-1)}

    def choose(state: State, syllabus: Syllabus, draw: int) -> np.ndarray:
        number, place = divmod(draw, len(state["order"]))
        return state["order"][place] if number == state["block"] // blocks else np.array(syllabus.usual(draw))

    def measure(state: State, syllabus: Syllabus, examiner: Examiner) -> State:
        size, order = draws_a_block(syllabus), state["order"].copy()
        block, first = examiner.draws // size, examiner.draws % len(order)
        if block == state["block"]:
            return state
        is_new_pool = block // blocks != state["block"] // blocks
        last = len(order) if is_new_pool else (block % blocks + 1) * size
        rows = np.concatenate([choose(state, syllabus, examiner.draws + n) for n in range(last - first)])
        rates = np.nan_to_num(examiner.pass_rates(syllabus.examples(rows)))
        order[first:last] = rows[np.argsort(-rates, kind="stable")].reshape(-1, syllabus.count)
        return {"order": order, "block": np.int32(block)}

    return Curriculum(init, choose, measure=measure, metrics=lambda state, _: {"block": state["block"] % blocks + 1})


@recorded
def by_angles(spread: float = 1000.0, weight: float = 8.0, target: float = 0.5) -> Curriculum:
    """GAIN-RL's curriculum: sorts the rows by falling angle concentration, and draws places from a bell curve that
    starts at the first.

    Its std is `spread` rows, and at most a 7.5th of them. For each 256 prompts, its centre moves on by that times
    clip((tanh(2 (accuracy - target)) + tanh(2 mean concentration)) / 2, 0, 1).
    """
    require(spread > 0, f"The spread must be above 0, but it is {spread}.")

    def std(syllabus: Syllabus) -> float:
        return min(spread, len(syllabus) / _FEWEST_SPREADS)

    def init(syllabus: Syllabus) -> State:
        size = len(syllabus)
        return {"order": np.arange(size, dtype=np.int32), "scores": np.zeros(size, np.float32), "centre": np.float32(0)}

    def measure(state: State, syllabus: Syllabus, examiner: Examiner) -> State:
        if examiner.step:
            return state
        shared, rows = _shared_start(syllabus), range(len(syllabus))
        scores = np.fromiter((concentration(x, shared, weight) for x in examiner.states(rows)), np.float32)
        return state | {"order": np.argsort(-scores, kind="stable"), "scores": scores}

    def choose(state: State, syllabus: Syllabus, draw: int) -> np.ndarray:
        centre, reach = float(state["centre"]), 6 * std(syllabus) + syllabus.count
        places = np.arange(max(int(centre - reach), 0), min(int(centre + reach) + 1, len(syllabus)))
        keys = syllabus.random(draw).gumbel(size=len(places)) - ((places - centre) / std(syllabus)) ** 2 / 2
        return state["order"][np.resize(places[np.argsort(-keys)], syllabus.count)]

    def observe(state: State, syllabus: Syllabus, results: Results) -> State:
        if not len(results.rows):
            return state
        signals = results.pass_rates.mean() - target, state["scores"][results.rows].mean()
        move = np.tanh(2 * np.array(signals)).mean().clip(0, 1) * std(syllabus) * len(results.rows) / _ROUND
        return state | {"centre": np.float32(min(state["centre"] + move, len(syllabus) - 1))}

    return Curriculum(init, choose, observe, measure, lambda state, syllabus: {"centre": state["centre"]})


def concentration(states: np.ndarray, shared: int, weight: float) -> float:
    """The mean cosine among a prompt's own tokens, + `weight` times that between them and its first `shared` ones."""
    units = states / np.maximum(np.linalg.norm(states, axis=-1, keepdims=True), 1e-12)
    shared = min(shared, len(units) - 1)
    own = units[shared:].mean(axis=0)
    return float(own @ own + (weight * own @ units[:shared].mean(axis=0) if shared else 0))


def _shared_start(syllabus: Syllabus) -> int:
    """How many tokens the prompts start with alike, such as a system prompt's, going by an even sample of them."""
    batch = syllabus.dataset.batch(range(0, len(syllabus), -(-len(syllabus) // 256)))
    tokens = np.asarray(batch.tokens)[:, : np.min(batch.length)]
    return int(np.cumprod((tokens == tokens[0]).all(axis=0)).sum())
