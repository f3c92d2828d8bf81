"""Short sentences to put from English into German."""

import random

from jaxrl_llm.data import Example, to_examples
from jaxrl_llm.envs.base import check_difficulty, is_held_out

_WORDS = (
    {"I see": "Ich sehe", "We have": "Wir haben", "She buys": "Sie kauft", "He paints": "Er malt"},
    {"two": "zwei", "three": "drei", "four": "vier", "five": "fünf", "six": "sechs", "ten": "zehn"},
    {"red": "rote", "old": "alte", "small": "kleine", "new": "neue", "green": "grüne"},
    {"books": "Bücher", "houses": "Häuser", "cars": "Autos", "flowers": "Blumen", "chairs": "Stühle"},
)


def translation(count: int, seed: int = 0, held_out: bool = False, difficulty: int = 1) -> list[Example]:
    """A generated task: translate `difficulty` sentences like "We have two red cars.", in the form that the reward
    `translation` reads.
    """
    check_difficulty("translation", difficulty, 5)
    rng, rows = random.Random(seed), list[dict[str, str]]()
    while len(rows) < count:
        sentences = [[rng.choice(list(words.items())) for words in _WORDS] for _ in range(difficulty)]
        english, german = (" ".join(" ".join(x[side] for x in own) + "." for own in sentences) for side in (0, 1))
        if is_held_out(english) == held_out:
            question = f"Think within <think>, then put this into German within <translate>: {english}"
            solution = f"<think>The words keep their order.</think><translate>{german}</translate>"
            rows.append({"question": question, "answer": german, "solution": solution})
    return to_examples(rows)
