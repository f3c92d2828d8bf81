"""Sudoku."""

import math
import random
import re
from typing import Any

from jaxrl_llm.data import Example
from jaxrl_llm.envs.base import check_difficulty, generate, stated

_LEVELS = [(2, 4), (2, 8), (2, 11), (3, 10), (3, 20), (3, 30), (3, 40), (3, 50)]


def sudoku(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: sudoku of 4 x 4 with 4, 8 or 11 blanks for `difficulty` 1 to 3, and then 9 x 9 with 10 to 50.
    Solutions need not be unique.
    """
    check_difficulty("sudoku", difficulty, len(_LEVELS))
    box, blanks = _LEVELS[difficulty - 1]
    size = box * box

    def draw(rng: random.Random) -> dict[str, Any]:
        rows, columns = (
            [band * box + i for band in rng.sample(range(box), box) for i in rng.sample(range(box), box)] for _ in "rc"
        )
        digits, hidden = rng.sample(range(1, size + 1), size), set(rng.sample(range(size * size), blanks))
        cells = "".join(str(digits[(box * (r % box) + r // box + c) % size]) for r in rows for c in columns)
        puzzle = "".join("_" if place in hidden else cell for place, cell in enumerate(cells))
        rule = f"Fill the blanks so that each row, column and {box} x {box} box has the digits 1 to {size} once."
        return {"question": f"{rule}\n{_grid(puzzle)}\nGive the whole grid.", "answer": _grid(cells), "puzzle": puzzle}

    return generate("sudoku", draw, count, seed, held_out)


def solves_sudoku(completion: str, puzzle: str) -> float:
    """1 for any valid grid that keeps the given digits."""
    cells, size = re.findall("[0-9]", stated(completion)), math.isqrt(len(puzzle))
    if len(cells) != len(puzzle) or any(given not in ("_", cell) for given, cell in zip(puzzle, cells, strict=True)):
        return 0.0
    box, places = math.isqrt(size), (divmod(place, size) for place in range(len(cells)))
    units = {
        unit
        for (r, c), x in zip(places, cells, strict=True)
        for unit in ((0, r, x), (1, c, x), (2, (r // box, c // box), x))
    }
    return float(len(units) == 3 * len(cells) and all(1 <= int(cell) <= size for cell in cells))


def _grid(cells: str) -> str:
    size = math.isqrt(len(cells))
    return "\n".join(" ".join(cells[start : start + size]) for start in range(0, len(cells), size))
