"""PC-GRPO's puzzles, which any image is its own label for."""

import glob
import random
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl_llm.data import Example, Image
from jaxrl_llm.envs.base import check_difficulty, generate, is_held_out, stated
from jaxrl_llm.envs.pictures import COLOURS, SIDE
from jaxrl_llm.errors import require
from jaxrl_llm.verifiers.answers import numbers_in

if TYPE_CHECKING:  # Pillow is imported on use, so that a run on text does without it.
    import PIL.Image

_GRIDS = ((1, 2), (2, 2), (2, 3), (2, 4), (3, 3))
_LONGEST_SIDE = 1024

Row = dict[str, Any]


def rotation(
    count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1, *, images: str = ""
) -> list[Example]:
    """A generated task: say by how many quarter turns a picture was rotated. It is a drawn landscape, or one of the
    files that `images` matches.
    """
    check_difficulty("rotation", difficulty, 1)
    choose, original = _pictures(images, held_out)

    def draw(rng: random.Random) -> Row:
        question = "By how many degrees was this picture turned clockwise: 0, 90, 180 or 270?"
        return dict(question=question, answer=str(90 * rng.randrange(4)), puzzle=choose(rng))

    def paint(row: Row) -> Row:
        return {"image": original(row["puzzle"]).rotate(-int(row["answer"]), expand=True)}

    return generate("rotation", draw, count, seed, held_out, paint)


def jigsaw(
    count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1, *, images: str = ""
) -> list[Example]:
    """A generated task: say where each tile of a shuffled picture belongs. The levels have 2, 4, 6, 8 and 9 tiles."""
    import PIL.Image

    check_difficulty("jigsaw", difficulty, len(_GRIDS))
    (down, across), (choose, original) = _GRIDS[difficulty - 1], _pictures(images, held_out)

    def draw(rng: random.Random) -> Row:
        question = (
            f"This picture's {down} rows of {across} tiles were shuffled. Places are numbered from 1, row by row. "
            "For each tile as you see it, give the place where it belongs, with commas between."
        )
        order = rng.sample(range(1, down * across + 1), down * across)
        return dict(question=question, answer=", ".join(map(str, order)), puzzle=choose(rng))

    def paint(row: Row) -> Row:
        whole = original(row["puzzle"])
        width, height = max(whole.width // across, 1), max(whole.height // down, 1)
        shuffled = PIL.Image.new("RGB", (width * across, height * down))
        for place, home in enumerate(numbers_in(row["answer"])):
            y, x = divmod(int(home) - 1, across)
            tile = whole.crop((x * width, y * height, (x + 1) * width, (y + 1) * height))
            shuffled.paste(tile, (place % across * width, place // across * height))
        return {"image": shuffled}

    return generate("jigsaw", draw, count, seed, held_out, paint)


def solves_puzzle(completion: str, answer: Any) -> dict[str, float]:
    """The share of the gold's numbers that are in their place; 0 for a jigsaw's answer that is no order of its tiles.

    `order` numbers a jigsaw's answers, with 0 for all that are invalid. It is -1 for a puzzle of one number.
    """
    gold, said = (numbers_in(text.replace(",", " ")) for text in (str(answer), stated(completion)))
    is_valid = len(said) == 1 if len(gold) == 1 else sorted(said) == sorted(gold)
    share = sum(a == b for a, b in zip(said, gold, strict=True)) / len(gold) if is_valid else 0.0
    rank = 0
    for place, tile in enumerate(said if is_valid else ()):  # Its place among all orders, which float32 holds exactly.
        rank = rank * (len(said) - place) + sum(later < tile for later in said[place:])
    return {"reward": share, "correct": float(share == 1), "order": -1 if len(gold) == 1 else is_valid * (1 + rank)}


def _pictures(
    pattern: str, held_out: bool
) -> "tuple[Callable[[random.Random], Any], Callable[[Any], PIL.Image.Image]]":
    """A function that draws a picture's name, and one that gives that picture. Held-out files are never trained on."""
    if not pattern:
        return lambda rng: rng.getrandbits(32), _landscape
    paths = {Path(x).name: x for x in sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True))}
    require(
        any(is_held_out(repr(name)) == held_out for name in paths),
        f"'{pattern}' matches {len(paths)} files, which is too few to hold a quarter out. Give more.",
    )
    names = list(paths)

    def read(name: str) -> "PIL.Image.Image":
        (image := Image.of(paths[name]).open()).thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return image

    return lambda rng: rng.choice(names), read


def _landscape(seed: int) -> "PIL.Image.Image":
    """A house between sky and grass. The sun is on the left and the tree on the right, so each tile has one place."""
    import PIL.Image
    import PIL.ImageDraw

    rng, image = random.Random(seed), PIL.Image.new("RGB", (SIDE, SIDE), "#a8d8ff")
    pen, ground, x = PIL.ImageDraw.Draw(image), rng.randint(140, 175), rng.randint(60, 100)
    pen.rectangle([0, ground, SIDE, SIDE], COLOURS["green"])
    pen.circle((rng.randint(20, 55), rng.randint(20, 50)), rng.randint(12, 18), "#ffdd33")
    pen.rectangle([x, ground - 50, x + 64, ground + 10], COLOURS[rng.choice(["blue", "orange", "purple"])])
    pen.polygon([x - 10, ground - 50, x + 32, ground - rng.randint(80, 100), x + 74, ground - 50], COLOURS["red"])
    pen.rectangle([x + 24, ground - 20, x + 40, ground + 10], "#553311")
    pen.rectangle([(tree := rng.randint(190, 205)) - 4, ground - 50, tree + 4, ground + 20], "#553311")
    pen.circle((tree, ground - 62), 18, "#116622")
    return image
