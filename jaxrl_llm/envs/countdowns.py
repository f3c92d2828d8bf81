"""Countdown: reach a target with given numbers."""

import ast
import operator
import random
import re
from fractions import Fraction
from typing import Any

from jaxrl_llm.data import Example
from jaxrl_llm.envs.base import check_difficulty, generate, stated

_OPERATIONS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def countdown(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: combine `difficulty` + 2 numbers from 1 to 50 to reach a whole target from 1 to 999. There is
    always a way.
    """
    check_difficulty("countdown", difficulty, 6)

    def draw(rng: random.Random) -> dict[str, Any]:
        while True:
            numbers = sorted(rng.randint(1, 50) for _ in range(difficulty + 2))
            terms = list(map(str, numbers))
            while len(terms) > 1:
                rng.shuffle(terms)
                terms.append(f"({terms.pop()} {rng.choice('+-*/')} {terms.pop()})")
            if (target := value_of(terms[0])) is not None and target.denominator == 1 and 1 <= target <= 999:
                question = f"Make {target} from the numbers {numbers}, using each once, with +, -, *, / and brackets."
                return {"question": question, "answer": terms[0][1:-1], "puzzle": [numbers, int(target)]}

    return generate("countdown", draw, count, seed, held_out)


def solves_countdown(completion: str, puzzle: Any) -> float:
    """1 for any expression that uses exactly the numbers and has the target's value."""
    (numbers, target), said = puzzle, stated(completion).partition("=")[0].strip()
    for sign, plain in (
        ("\\times", "*"),
        ("\\cdot", "*"),
        ("\\div", "/"),
        ("\N{MULTIPLICATION SIGN}", "*"),
        ("÷", "/"),
    ):
        said = said.replace(sign, plain)
    return float(sorted(re.findall(r"\d+", said)) == sorted(map(str, numbers)) and value_of(said) == target)


def value_of(expression: str) -> Fraction | None:
    """Exact, and None for anything but whole numbers, the four operations and brackets. It is parsed, never run."""

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.BinOp):
            return _OPERATIONS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return Fraction(node.value)
        raise ValueError

    try:
        return (
            value(ast.parse(expression, mode="eval").body)
            if re.fullmatch(r"[0-9+\-*/() ]{1,200}", expression)
            else None
        )
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        return None
