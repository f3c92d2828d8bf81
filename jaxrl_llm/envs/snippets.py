"""Small Python functions whose output is to be predicted, and running any such function on literal arguments."""

import ast
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.data import Example, to_examples
from jaxrl_llm.envs.base import check_difficulty, is_held_out, stated
from jaxrl_llm.errors import require
from jaxrl_llm.sandbox import Ending, Sandbox, python_command

OUTPUT_QUESTION = "```python\n{program}\n```\nWhat does f({input}) return? Put it between <answer> and </answer>."

_LONGEST_LITERAL = 2000
_STEPS: dict[str, Callable[[list[int], int], list[int]]] = {
    "[x + {n} for x in xs]": lambda xs, n: [x + n for x in xs],
    "[x * {n} for x in xs]": lambda xs, n: [x * n for x in xs],
    "[x % {n} for x in xs]": lambda xs, n: [x % n for x in xs],
    "[x for x in xs if x > {n}]": lambda xs, n: [x for x in xs if x > n],
    "sorted(xs + [{n}])": lambda xs, n: sorted([*xs, n]),
    "xs[::-1] + [{n}]": lambda xs, n: [*xs[::-1], n],
}


def programs(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: say what a function of `difficulty` + 1 steps makes of a list of digits. Rows also have its
    `program` and `input`.
    """
    check_difficulty("programs", difficulty, 10)
    rng, rows = random.Random(seed), list[dict[str, Any]]()
    while len(rows) < count:
        lines, found = ["def f(xs):"], (given := rng.choices(range(10), k=4))
        for text, step in rng.choices(list(_STEPS.items()), k=difficulty + 1):
            lines.append(f"    xs = {text.format(n=(number := rng.randint(2, 6)))}")
            found = step(found, number)
        row = {"program": "\n".join([*lines, "    return xs"]), "input": repr(given)}
        if is_held_out(row["program"]) == held_out:
            rows.append(row | {"question": OUTPUT_QUESTION.format(**row), "answer": repr(found)})
    return to_examples(rows)


def predicts_output(completion: str, answer: str) -> float:
    return float(same(stated(completion), str(answer)))


def literal(text: str) -> tuple[Any] | None:
    """The value that `text` spells, alone in a tuple; None if it spells none. It is parsed, never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return (ast.literal_eval(text.strip()),) if len(text) <= _LONGEST_LITERAL else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return None


def same(first: str, second: str) -> bool:
    return (value := literal(first)) is not None and value == literal(second)


def outputs_of(sandbox: Sandbox, program: str, inputs: Sequence[str]) -> list[str] | None:
    """What the program's `f` returns for each list of arguments, as literals; None if anything fails or is none."""
    calls = [literal(f"({text},)") for text in inputs]
    if not all(call and isinstance(call[0], tuple) for call in calls):
        return None
    script = f"{program}\n\nprint('\\n' + repr([f(*call) for call, in {calls!r}]))\n"
    result = sandbox.run(python_command("main.py"), {"main.py": script})
    require(result.ending is not Ending.BROKEN, f"The sandbox failed ({result.stderr.strip()[:200]}).")
    (found,) = (result.succeeded and literal(result.stdout.rstrip().rpartition("\n")[2])) or (None,)
    return list(map(repr, found)) if isinstance(found, list) and len(found) == len(inputs) else None
