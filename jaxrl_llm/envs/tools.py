"""Tools for `Tools`. Each function here makes one, or a few that belong together."""

import ast
import functools
import json
import logging
import math
import operator
import re
import urllib.request
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxrl_llm import chat
from jaxrl_llm.calls import recorded
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example, Image, Video
from jaxrl_llm.data.attachments import images_of, labelled
from jaxrl_llm.data.examples import find_column
from jaxrl_llm.data.reading import read_rows
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.sandbox import Ending, Sandbox, python_command
from jaxrl_llm.verifiers.answers import numbers_in, structured
from jaxrl_llm.verifiers.databases import run_query
from jaxrl_llm.verifiers.reader import after_thinking, last_code

__all__ = ["ask_model", "calculator", "frames", "notes", "python", "search", "sqlite", "zoom"]

_SANDBOX = Sandbox()
_OPERATIONS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_LONGEST_NUMBER_BITS = 10_000
_NARROWEST_CROP = 50


@recorded
def python(sandbox: Sandbox = _SANDBOX) -> Callable[[str], str]:
    """A tool that runs Python. Each call gets a new sandbox, so nothing is kept between calls."""

    def python(code: str) -> str:
        """Runs a Python program, and gives what it prints."""
        result = sandbox.run(python_command("main.py"), {"main.py": last_code(code, "python") or code})
        require(result.ending is not Ending.BROKEN, f"The sandbox failed ({result.stderr.strip()[:200]}).")
        if not result.succeeded:
            last = result.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(last if result.ending is Ending.EXITED else result.ending.name.lower().replace("_", " "))
        return result.stdout.rstrip() or "(nothing was printed)"

    vars(python)["check"] = sandbox.check
    return python


@recorded
def calculator() -> Callable[[str], str]:
    """A tool that works out arithmetic, exactly where it can. The expression is parsed, never run."""

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int() | float() as number):
                return Fraction(repr(number))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
                a, b = value(left), value(right)
                if (
                    isinstance(operation, ast.Pow)
                    and max(abs(a.numerator), a.denominator).bit_length() * abs(b) > _LONGEST_NUMBER_BITS
                ):
                    raise OverflowError("the result is too large")
                return Fraction(_OPERATIONS[type(operation)](a, b))
        raise ValueError("use only numbers, brackets and + - * / // % **")

    def calculator(expression: str) -> str:
        """Works out an arithmetic expression."""
        if len(expression) > 500:
            raise ValueError("the expression is too long")
        found = value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
        return str(found) if found.denominator == 1 else f"{float(found):.12g}"

    return calculator


@recorded
def search(corpus: str = "", url: str = "", count: int = 3, numbered: bool = False) -> Callable[..., str]:
    """A tool that searches by BM25: in the rows of `corpus`, which have a `text` or `contents`, or else in each row's
    own `documents`.

    With a `url` it asks a retrieval server in Search-R1's protocol instead. With `numbered`, each of a row's own
    documents starts with its place among them, as `[1]`, and the policy is asked to cite that.
    """
    require(not (numbered and (corpus or url)), "Only a row's own documents can be numbered.")
    require(count >= 1 and not (corpus and url), "Give a count of at least 1, and a corpus or a url but not both.")
    require(not url or url.startswith(("http://", "https://")), f"The url '{url}' must start with http:// or https://.")
    index = _index(tuple(_passage(*row) for row in read_rows(corpus))) if corpus else None

    def search(query: str, example: Example) -> str:
        """Finds passages."""
        own = structured(cell(example, "documents"))
        require(bool(url or index or own), "There is nothing to search. Give a corpus, a url or a column 'documents'.")
        own = [f"[{number}] {text}" for number, text in enumerate(own, 1)] if numbered else own
        found = _ask(url, query, count) if url else (index or _index(tuple(own)))(query, count)
        return "\n".join(found) or "Nothing was found."

    search.__doc__ = "Finds passages. Cite those that you rely on by number, as [1]." if numbered else search.__doc__
    return search


@recorded
def ask_model(
    model: Named = None, name: str = "ask", description: str = "Asks another language model.", max_tokens: int = 256
) -> Callable[[str], str]:
    """A tool that asks another model, which sees only the question and answers greedily. The policy sees `name` and
    `description`.
    """
    require(name.isidentifier(), f"A tool's name must be one word, but it is '{name}'.")
    helper = chat.resolve(model)

    def ask(question: str) -> str:
        (reply,) = helper.replies([chat.escaped(question)], max_tokens)
        if reply is None:
            raise RuntimeError("the model did not answer")
        return after_thinking(reply.text).strip() or "(no answer)"

    ask.__name__, ask.__doc__, vars(ask)["check"] = name, description, helper.check
    return ask


@recorded
def sqlite(path: str = "", timeout_s: float = 10.0, rows: int = 20) -> Callable[..., str]:
    """A tool that runs read-only SQL on the file `path`, or on the one that a row's `database` names in that folder."""

    def sql(query: str, example: Example) -> str:
        """Runs one SQLite query. The tables are listed in sqlite_master."""
        file = Path(path).expanduser() / (cell(example, "database") or "")
        if (found := run_query(file, last_code(query) or query, timeout_s)) is None:
            raise ValueError("the query failed, would write, or took too long")
        more = [f"({len(found) - rows} more rows)"] if len(found) > rows else []
        return "\n".join([*(" | ".join(map(str, row)) for row in found[:rows]), *more]) or "(no rows)"

    return sql


def notes() -> list[Callable[..., str]]:
    """A tool that is a key-value memory, which lasts for an episode."""

    def remember(entry: str, memory: dict[str, str]) -> str:
        """Keeps "key: value". With no value, forgets the key."""
        key, _, value = (part.strip() for part in entry.partition(":"))
        memory.update({key: value}) if value else memory.pop(key)
        return "Done."

    def recall(key: str, memory: dict[str, str]) -> str:
        """Gives a key's value."""
        return memory.get(key, f"Unknown. The keys are: {', '.join(memory)}")

    return [remember, recall]


@recorded
def zoom(size: int = 0) -> Callable[..., Image]:
    """A tool that crops the prompt's first image at its full resolution, and scales the crop's longer side to `size`,
    if given.

    Coordinates are thousandths of the image's sides, so they do not depend on how the model's view of it was scaled.
    """

    def zoom(box: str, example: Example) -> Image:
        """Shows a part of the image closely. Give left, top, right, bottom, each from 0 to 1000."""
        images, numbers = images_of(example.prompt), numbers_in(box)
        require(bool(images), f"{example.place}: there is no image to zoom into. Add one.")
        if len(numbers) != 4 or not (0 <= numbers[0] < numbers[2] <= 1000 and 0 <= numbers[1] < numbers[3] <= 1000):
            raise ValueError("give four numbers from 0 to 1000, with left < right and top < bottom")
        left, top, right, bottom = (x * side / 1000 for x, side in zip(numbers, images[0].size * 2, strict=True))
        part = images[0].open().crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
        if max(part.size) > _NARROWEST_CROP * min(part.size):
            raise ValueError("the part is too narrow")
        scale = size / max(part.size) or 1
        return Image.of(part.resize((max(round(part.width * scale), 1), max(round(part.height * scale), 1))))

    return zoom


@recorded
def frames(count: int = 8) -> Callable[..., list[str | Image]]:
    """A tool that shows `count` evenly spaced frames from a stretch of the row's `video`."""
    require(count >= 1, f"The count of frames must be at least 1, but it is {count}.")

    def frames(span: str, example: Example) -> list[str | Image]:
        """Shows more frames of the video. Give the numbers of the first and the last."""
        video, numbers = (
            cell(example, "video") or next(iter(cell(example, "videos") or ()), None),
            re.findall(r"\d{1,9}", span),
        )
        if not isinstance(video, Video):
            raise UserError(f"{example.place}: there is no column 'video' to take frames from. Add it.")
        if len(numbers) != 2 or not int(numbers[0]) <= int(numbers[1]) < video.length:
            raise ValueError(f"give two numbers from 0 to {video.length - 1}, the lower first")
        return labelled(video.spread(count, *map(int, numbers)))

    return frames


def _passage(place: str, row: dict[str, Any]) -> str:
    key, title = find_column(row, ("text", "contents")), row.get(find_column(row, ("title",)) or "")
    require(key is not None, f"{place}: a passage needs a 'text' or 'contents'.")
    return f"{title}: {row[key or '']}" if title else str(row[key or ""])


@functools.lru_cache(maxsize=256)
def _index(passages: tuple[str, ...]) -> Callable[[str, int], list[str]]:
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets DEBUG.

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())

    require(any(map(words, passages)), "The corpus has no words.")
    index = bm25s.BM25()
    index.index(list(map(words, passages)), show_progress=False)

    def find(query: str, count: int) -> list[str]:
        known = [word for word in words(query) if word in index.vocab_dict]
        scores = index.get_scores(known) if known else None
        return (
            [] if scores is None else [passages[i] for i in (-scores).argsort(kind="stable")[:count] if scores[i] > 0]
        )

    return find


def _ask(url: str, query: str, count: int) -> Sequence[str]:
    body = json.dumps({"queries": [query], "topk": count, "return_scores": True}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=30
    ) as reply:
        return [hit["document"]["contents"] for hit in json.load(reply)["result"][0]]
