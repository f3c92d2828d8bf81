"""Which of a few passages answer a query, asked as each kind of ranker is."""

import json
from collections.abc import Iterator
from typing import Any

from jaxrl_llm.data import Example, to_examples
from jaxrl_llm.envs.base import check_difficulty
from jaxrl_llm.envs.facts import lookup

_THINK = "Think within <think>, then within <answer>"


def ranking(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: order 3 + `difficulty` passages for a query. The reward `reason_rank` reads the answer."""

    def row(query: str, graded: dict[str, int]) -> dict[str, Any]:
        order = sorted(range(1, len(graded) + 1), key=lambda number: -list(graded.values())[number - 1])
        request = f"{_THINK} order them from the most useful, like [2] > [1]."
        return _row(query, graded, request, " > ".join(f"[{n}]" for n in order)) | {"relevant": order[:1]}

    return to_examples(row(*case) for case in _cases(count, seed, held_out, difficulty))


def passage_scores(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: score each of several passages for a query. The reward `group_rank` reads the answer."""
    request, cases = f"{_THINK} score each from 0 to 10, as a JSON list.", _cases(count, seed, held_out, difficulty)
    return to_examples(_row(query, graded, request, json.dumps([*graded.values()])) for query, graded in cases)


def relevance(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: score one passage a row for a query. The reward `erank` reads the answers. Set `data.bundle` to
    3 + `difficulty`.
    """
    rows = [
        _row(query, {text: grade}, f"{_THINK} score it from 0 to 10.", str(grade))
        | {"query_id": number, "relevant": grade == 10, "reference_score": grade}
        for number, (query, graded) in enumerate(_cases(count // (3 + difficulty) or 1, seed, held_out, difficulty))
        for text, grade in graded.items()
    ]
    return to_examples(rows)


def _cases(count: int, seed: int, held_out: bool, difficulty: int) -> Iterator[tuple[str, dict[str, int]]]:
    """A passage gets 10 if it has the answer, 3 if it shares a word with what is asked for, and else 0."""
    check_difficulty("ranking", difficulty, 7)
    for number, example in enumerate(lookup(count, seed, held_out)):
        (gold,), words = example.columns["gold_passages"], set(example.columns["sub_queries"][0].split())
        shown = [text for text in example.columns["documents"] if text != gold][: 2 + difficulty]
        shown.insert(number % (3 + difficulty), gold)
        yield str(example.prompt), {x: 10 if x == gold else 3 * bool(words & set(x.split())) for x in shown}


def _row(query: str, graded: dict[str, int], request: str, answer: str) -> dict[str, Any]:
    listed = "".join(f"[{number}] {text}\n" for number, text in enumerate(graded, 1))
    solution = f"<think>I look for what the query names.</think><answer>{answer}</answer>"
    return {"question": f"Query: {query}\n{listed}{request}", "answer": answer, "solution": solution}
