"""Preparations that put a question in other ways, or add what a reward without a verifier needs."""

import math
import random
import string
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxrl_llm.calls import recorded
from jaxrl_llm.data.disk_list import spool
from jaxrl_llm.data.examples import Example, Response
from jaxrl_llm.data.messages import is_conversation
from jaxrl_llm.data.preparations import Examples, Preparation, extended
from jaxrl_llm.errors import require
from jaxrl_llm.verifiers.text import gold_option, options_of

__all__ = ["gold_as_response", "in_directions", "with_options", "with_rewrites"]

SHUFFLED = "shuffled"
"""The name of the context in which a question's options have another order."""


@recorded
def gold_as_response(before: str = " ") -> Preparation:
    """Makes each row's gold answer, after the text `before`, its one stored response. RLPR and DRO score that."""

    def change(example: Example) -> Example:
        require(example.answer is not None, f"{example.place}: this method needs a gold answer. Add it.")
        return replace(example, responses=(Response(f"{before}{example.answer}"),))

    return lambda training, evaluation: (spool(map(change, training)), evaluation)


@recorded
def with_rewrites(column: str = "rewrite") -> Preparation:
    """Co-Reward's: after each row comes the same one with the prompt in `column`. Draw them with `data.bundle=2`."""

    def both(example: Example) -> Iterator[Example]:
        other = example.columns.get(column)
        require(
            is_conversation(other) or (isinstance(other, str) and bool(other.strip())),
            f"{example.place}: this method needs the question in other words, in the column '{column}'. Add it.",
        )
        return iter((example, replace(example, prompt=other)))  # type: ignore[arg-type]

    return lambda training, evaluation: (spool(x for example in training for x in both(example)), evaluation)


@recorded
def with_options(request: str = 'End with "Answer:" and the letter.') -> Preparation:
    """Lists the column `choices` after the question, by letter.

    For ACRE each row also gets the same list in another order as a context, and those letters as its responses.
    """

    def change(example: Example) -> Example:
        if SHUFFLED in example.contexts:
            return example
        options = options_of(example.columns.get("choices"))
        gold = gold_option(example.columns.get("answer"), options)
        require(
            2 <= len(options) <= 26 and gold is not None,
            f"{example.place}: give 2 to 26 'choices', and one as the answer.",
        )
        order, rng = list(range(len(options))), random.Random(zlib.crc32(repr(example.prompt).encode()))
        while order == sorted(order):
            rng.shuffle(order)

        def listing(order: Sequence[int]) -> str:
            return (
                "".join(f"\n{x}. {options[i]}" for x, i in zip(string.ascii_uppercase, order, strict=False))
                + f"\n{request}"
            )

        letters = (
            Response(f" {x}", float(i == gold), {"option": i}, False)
            for x, i in zip(string.ascii_uppercase, order, strict=False)
        )
        shuffled = {SHUFFLED: extended(example.prompt, listing(order))}
        return replace(
            example,
            prompt=extended(example.prompt, listing(sorted(order))),
            contexts=shuffled,
            responses=tuple(letters),
        )

    return lambda training, evaluation: (spool(map(change, training)), spool(map(change, evaluation)))


@recorded
def in_directions(
    names: Sequence[str] = ("helpfulness", "verbosity"), low: float = -45.0, high: float = 0.0
) -> Preparation:
    """DPA's: each row gets the weights (cos a, sin a) as the columns `names`, and as whole percentages in its prompt.

    In training, a is drawn for each row from `low` to `high` degrees; evaluation has the middle.
    """
    require(len(names) == 2 and low <= high, f"A direction needs two names and low <= high: {names}, {low}, {high}.")

    def change(example: Example, degrees: float) -> Example:
        weights = dict(zip(names, (math.cos(math.radians(degrees)), math.sin(math.radians(degrees))), strict=True))
        wish = " + ".join(f"{name}*{round(100 * weight)}" for name, weight in weights.items())
        return replace(
            example, prompt=extended(example.prompt, f"\nMaximise {wish}."), columns={**example.columns, **weights}
        )

    def prepare(training: Examples, evaluation: Examples) -> tuple[Examples, Examples]:
        rng = random.Random(0)
        return spool(change(x, rng.uniform(low, high)) for x in training), [
            change(x, (low + high) / 2) for x in evaluation
        ]

    return prepare
