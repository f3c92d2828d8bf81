"""Boolean satisfiability, as in "SATURN: SAT-based Reinforcement Learning to Unleash Language Model Reasoning"."""

import random
import re
import string
from typing import Any

from jaxrl_llm.data import Example
from jaxrl_llm.envs.base import check_difficulty, generate, stated


def sat(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: satisfiable 3-SAT with `difficulty` + 3 variables and four times as many clauses. The levels
    are our own.

    Neither all true nor all false is a solution, so no fixed answer of that kind pays.
    """
    check_difficulty("sat", difficulty, 23)
    names = string.ascii_uppercase[: difficulty + 3]

    def draw(rng: random.Random) -> dict[str, Any]:
        while True:
            planted, clauses = "".join(rng.choice("01") for _ in names), set[tuple[int, ...]]()
            while len(clauses) < 4 * len(names):
                clause = tuple(rng.choice((1, -1)) * (i + 1) for i in sorted(rng.sample(range(len(names)), 3)))
                clauses |= {clause} if _satisfies(planted, [clause]) else set()
            if not any(_satisfies(bit * len(names), clauses) for bit in "01"):
                break
        listed = " & ".join(
            "(" + " | ".join("!" * (x < 0) + names[abs(x) - 1] for x in clause) + ")" for clause in sorted(clauses)
        )
        question = f"Make this formula true: {listed}\n"
        question += f"Give the values of A to {names[-1]} in order, as {len(names)} digits 0 or 1."
        return {"question": question, "answer": planted, "puzzle": [len(names), sorted(clauses)]}

    return generate("sat", draw, count, seed, held_out)


def solves_sat(completion: str, puzzle: Any) -> float:
    """1 for any assignment that satisfies every clause."""
    (variables, clauses), bits = puzzle, "".join(re.findall("[0-9]", stated(completion)))
    return float(len(bits) == variables and set(bits) <= {"0", "1"} and _satisfies(bits, clauses))


def _satisfies(bits: str, clauses: Any) -> bool:
    return all(any((bits[abs(x) - 1] == "1") == (x > 0) for x in clause) for clause in clauses)
