"""Made-up facts, which a model can only look up."""

import itertools
import random

from jaxrl_llm.data import Example, to_examples
from jaxrl_llm.envs.base import check_difficulty, is_held_out

_COLOURS = ("red", "blue", "green", "white", "black", "yellow", "grey", "brown", "pink", "orange")
_THINGS = ("door", "safe", "box", "gate", "locker", "chest", "van", "drawer", "case", "cabin")


def lookup(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: find one code among a row's own 10 x `difficulty` `documents`."""
    check_difficulty("lookup", difficulty, 10)
    rng, rows = random.Random(seed), []
    places = [" ".join(pair) for pair in itertools.product(_COLOURS, _THINGS)]
    for asked in rng.choices([place for place in places if is_held_out(place) == held_out], k=count):
        others = rng.sample([place for place in places if place != asked], 10 * difficulty - 1)
        codes = {place: rng.randint(100, 999) for place in sorted([asked, *others])}
        documents = [f"The code of the {place} is {code}." for place, code in codes.items()]
        actions = [f"<search>{asked}</search>", f"<answer>{codes[asked]}</answer>"]
        evidence = {"gold_passages": [documents[list(codes).index(asked)]], "sub_queries": [asked]}
        row = {"question": f"What is the code of the {asked}?", "answer": str(codes[asked])}
        rows.append(row | {"documents": documents, "actions": actions} | evidence)
    return to_examples(rows)
