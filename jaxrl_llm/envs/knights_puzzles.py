"""Knights, who always tell the truth, and knaves, who always lie."""

import itertools
import operator
import random
import re
from typing import Any

from jaxrl_llm.data import Example
from jaxrl_llm.envs.base import check_difficulty, generate, stated

_NAMES = "ABCDEFGH"
_ROLES = ("knave", "knight")
_FORMS: dict[str, Any] = {
    "{} and {}": operator.and_,
    "{} or {}": operator.or_,
    "If {} then {}": operator.le,
    "{} if and only if {}": operator.eq,
}


def knights_and_knaves(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: `difficulty` + 1 people each say one thing, and exactly one assignment of roles fits."""
    check_difficulty("knights_and_knaves", difficulty, len(_NAMES) - 1)
    people = range(difficulty + 1)

    def draw(rng: random.Random) -> dict[str, Any]:
        while True:
            said = [
                (rng.choice(list(_FORMS)), [(who, rng.random() < 0.5) for who in sorted(rng.sample(people, 2))])
                for _ in people
            ]
            fits = [
                roles
                for roles in itertools.product((False, True), repeat=len(people))
                if all(
                    _FORMS[form](*(roles[who] == role for who, role in claims)) == own
                    for own, (form, claims) in zip(roles, said, strict=True)
                )
            ]
            if len(fits) == 1:
                break
        lines = "".join(
            f'{_NAMES[i]} says: "{form.format(*(_claim(*x) for x in claims))}."\n'
            for i, (form, claims) in enumerate(said)
        )
        question = (
            f'Knights always tell the truth, and knaves always lie.\n{lines}Say what each is, as in "A is a knight".'
        )
        return {"question": question, "answer": ", ".join(map(_claim, people, fits[0])), "puzzle": said}

    return generate("knights_and_knaves", draw, count, seed, held_out)


def solves_knights_and_knaves(completion: str, answer: str) -> float:
    """1 if everyone is given their role, and nobody another as well."""
    said, gold = (
        {(who, role.lower()) for who, role in re.findall(r"\b([A-Z])(?: is a|:) ([Kk]night|[Kk]nave)\b", x)}
        for x in (stated(completion), answer)
    )
    return float(said == gold)


def _claim(who: int, is_knight: bool) -> str:
    return f"{_NAMES[who]} is a {_ROLES[is_knight]}"
