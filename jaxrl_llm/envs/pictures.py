"""Questions about drawn pictures. Coordinates are pixels of the picture, whose sides are `SIDE`."""

import functools
import json
import random
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jaxrl_llm.data import Example, Image
from jaxrl_llm.envs.base import check_difficulty, generate, stated
from jaxrl_llm.verifiers.answers import numbers_in

if TYPE_CHECKING:  # Pillow is imported on use, so that a run on text does without it.
    import PIL.Image
    import PIL.ImageDraw

SIDE = 224
COLOURS = {"red": "#d62728", "blue": "#1f5fd6", "green": "#2ca02c", "orange": "#ff9f0e", "purple": "#9437bd"}
_SHAPES = ("circle", "square", "triangle")
_LABELS = ("Save", "Open", "Close", "Help", "Send", "Back", "Next", "Undo", "Print", "Share", "Copy", "Edit")
_GRID = 4

Row = dict[str, Any]
Shape = tuple[str, str, list[int]]


def count_shapes(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: count the shapes of one kind in a picture. There are from 1 to 5 + `difficulty`, among
    `difficulty` - 1 others.
    """
    check_difficulty("count_shapes", difficulty, 5)

    def draw(rng: random.Random) -> Row:
        (wanted, *others), number = rng.sample(_SHAPES, 3), rng.randint(1, 5 + difficulty)
        shapes = _scattered(rng, [wanted] * number + rng.choices(others, k=difficulty - 1))
        return dict(question=f"How many {wanted}s are there?", answer=str(number), puzzle=(wanted, shapes))

    return generate("count_shapes", draw, count, seed, held_out, lambda row: {"image": _painted(row["puzzle"][1])})


def locate_box(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: give the boxes of all shapes of one kind in a picture. There are up to `difficulty`, among as
    many others.
    """
    check_difficulty("locate_box", difficulty, 6)

    def draw(rng: random.Random) -> Row:
        wanted, *others = rng.sample(_SHAPES, 3)
        shapes = _scattered(rng, [wanted] * rng.randint(1, difficulty) + rng.choices(others, k=difficulty))
        answer = json.dumps([{"bbox_2d": box, "label": kind} for kind, _, box in shapes if kind == wanted])
        form = '[{"bbox_2d": [left, top, right, bottom], "label": "..."}]'
        question = f"Locate each {wanted} in this picture of {SIDE} x {SIDE} pixels, as {form}."
        return dict(question=question, answer=answer, puzzle=(wanted, shapes))

    return generate("locate_box", draw, count, seed, held_out, lambda row: {"image": _painted(row["puzzle"][1])})


def read_chart(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: read the height of one of a chart's 3 + `difficulty` bars. From level 2 on, half of the
    questions ask for the difference of two.
    """
    check_difficulty("read_chart", difficulty, 5)

    def draw(rng: random.Random) -> Row:
        bars = {name: rng.randint(1, 9) for name in "ABCDEFGH"[: 3 + difficulty]}
        first, second = sorted(rng.sample(sorted(bars), 2), key=lambda name: -bars[name])
        question, answer = f"How much higher is bar {first} than bar {second}?", bars[first] - bars[second]
        if difficulty == 1 or rng.random() < 0.5:
            question, answer = f"How high is bar {(name := rng.choice(sorted(bars)))}?", bars[name]
        return dict(question=question, answer=str(answer), puzzle=bars)

    def paint(row: Row) -> Row:
        (image, pen), step = _sheet(), (SIDE - 30) // len(row["puzzle"])
        for level in range(10):
            pen.line([22, 200 - 20 * level, SIDE, 200 - 20 * level], "#bbbbbb")
            pen.text((12, 200 - 20 * level), str(level), "black", _font(14), "mm")
        for place, (name, height) in enumerate(row["puzzle"].items()):
            pen.rectangle([28 + place * step, 200 - 20 * height, 20 + (place + 1) * step, 200], COLOURS["blue"])
            pen.text((24 + (place + 0.5) * step, 212), name, "black", _font(14), "mm")
        return {"image": image}

    return generate("read_chart", draw, count, seed, held_out, paint)


def boxes_and_charts(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: `locate_box` and `read_chart` in turn, with the `data_source` "boxes" or "charts"."""
    tasks: dict[str, Callable[..., list[Example]]] = {"boxes": locate_box, "charts": read_chart}
    made = [
        [
            replace(x, columns={**x.columns, "data_source": name})
            for x in task(-(-count // 2), seed, held_out, difficulty)
        ]
        for name, task in tasks.items()
    ]
    return [example for pair in zip(*made, strict=True) for example in pair][:count]


def click_button(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: click one of 2 + `difficulty` buttons on a screen. The gold answer is that button's box."""
    check_difficulty("click_button", difficulty, 10)

    def draw(rng: random.Random) -> Row:
        corners = [
            (8 + 72 * (n % 3), 10 + 54 * (n // 3) + rng.randrange(16)) for n in rng.sample(range(12), 2 + difficulty)
        ]
        buttons = {
            label: [x, y, x + 64, y + 28] for label, (x, y) in zip(rng.sample(_LABELS, 12), corners, strict=False)
        }
        label, box = next(iter(buttons.items()))
        form = "[{'action': 'click', 'coordinate': [x, y]}]"
        question = f"On this screen of {SIDE} x {SIDE} pixels, press {label}. Think within <think>, then give {form}."
        shown = form.replace("x, y", f"{box[0] + 32}, {box[1] + 14}")
        solution = f"<think>I see {label}.</think><answer>{shown}</answer>"
        return dict(question=question, answer=str(box), action="click", solution=solution, puzzle=buttons)

    def paint(row: Row) -> Row:
        image, pen = _sheet()
        for label, box in row["puzzle"].items():
            pen.rounded_rectangle(box, 6, COLOURS["blue"])
            pen.text((box[0] + 32, box[1] + 14), label, "white", _font(16), "mm")
        return {"image": image}

    return generate("click_button", draw, count, seed, held_out, paint)


def fine_print(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: read a number in small print within a ring, on a sheet of 1 + `difficulty` times the usual
    side. The rows' `actions` zoom in on it.
    """
    check_difficulty("fine_print", difficulty, 10)
    side = SIDE * (1 + difficulty)

    def draw(rng: random.Random) -> Row:
        number, x, y = rng.randrange(10, 100), rng.randrange(100, 900), rng.randrange(100, 900)
        actions = [f"<zoom>{x - 100}, {y - 100}, {x + 100}, {y + 100}</zoom>", f"<answer>{number}</answer>"]
        return dict(question="Which number is in the ring?", answer=str(number), actions=actions, puzzle=(number, x, y))

    def paint(row: Row) -> Row:
        (image, pen), (x, y) = _sheet(side), (place * side / 1000 for place in row["puzzle"][1:])
        pen.circle((x, y), side / 16, outline=COLOURS["red"], width=side // 64)
        pen.text((x, y), row["answer"], "black", _font(10), "mm")
        return {"image": image}

    return generate("fine_print", draw, count, seed, held_out, paint)


def flashed_number(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: find the number in one of a video's 8 + 8 `difficulty` frames. The frames near it are red. The
    rows' `actions` look there.
    """
    import PIL.Image
    import PIL.ImageDraw

    check_difficulty("flashed_number", difficulty, 6)
    length = 8 + 8 * difficulty

    def draw(rng: random.Random) -> Row:
        number, frame = rng.randrange(10, 100), rng.randrange(length)
        actions = [f"<frames>{frame}, {frame}</frames>", f"<answer>{number}</answer>"]
        question = f"One of this video's {length} frames, amid the red ones, shows a number. Which number?"
        return dict(question=question, answer=str(number), actions=actions, puzzle=(number, frame))

    plain, red = (Image.of(PIL.Image.new("RGB", (SIDE // 2,) * 2, colour)) for colour in ("white", COLOURS["red"]))

    def paint(row: Row) -> Row:
        frames: list[Any] = [red if abs(n - row["puzzle"][1]) <= 1 + difficulty else plain for n in range(length)]
        frames[row["puzzle"][1]] = image = red.open()
        PIL.ImageDraw.Draw(image).text((SIDE // 4,) * 2, row["answer"], "white", _font(48), "mm")
        return {"video": frames}

    return generate("flashed_number", draw, count, seed, held_out, paint)


def states_number(completion: str, answer: Any) -> float:
    """1 if the final answer has one number, in digits or as a word up to ten, and that is the gold."""
    words = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
    said = stated(completion).lower()
    found = {*numbers_in(said), *(words.index(x) for x in said.replace(".", " ").split() if x in words)}
    return float(found == {float(answer)})


def _scattered(rng: random.Random, kinds: list[str]) -> list[Shape]:
    """Each in a square of its own, so that none overlap."""
    room, shapes = SIDE // _GRID, []
    for kind, square in zip(kinds, rng.sample(range(_GRID**2), len(kinds)), strict=True):
        size = rng.randint(room // 2, room - 10)
        left, top = (room * place + rng.randint(3, room - size - 3) for place in divmod(square, _GRID))
        shapes.append((kind, rng.choice(sorted(COLOURS)), [left, top, left + size, top + size]))
    return shapes


def _painted(shapes: list[Shape]) -> "PIL.Image.Image":
    image, pen = _sheet()
    for kind, colour, (left, top, right, bottom) in shapes:
        right, bottom = right - 1, bottom - 1  # Pillow's boxes include their last pixel.
        if kind == "triangle":
            pen.polygon([left, bottom, (left + right) / 2, top, right, bottom], COLOURS[colour])
        else:
            (pen.ellipse if kind == "circle" else pen.rectangle)([left, top, right, bottom], COLOURS[colour])
    return image


def _sheet(side: int = SIDE) -> "tuple[PIL.Image.Image, PIL.ImageDraw.ImageDraw]":
    import PIL.Image
    import PIL.ImageDraw

    image = PIL.Image.new("RGB", (side, side), "white")
    return image, PIL.ImageDraw.Draw(image)


@functools.cache
def _font(size: int) -> Any:
    import PIL.ImageFont

    return PIL.ImageFont.load_default(size)
