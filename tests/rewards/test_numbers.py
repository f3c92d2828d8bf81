import random
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl_llm import Prompts, Rollout, Stop
from jaxrl_llm.rewards import last_number
from jaxrl_llm.verifiers import maths
from jaxrl_llm.verifiers.numbers import final_number

MINUS = "\N{MINUS SIGN}"
PIECES = [b"", b" and so on, then -", b"12", b",000", b"a long word.", *(bytes([b]) for b in range(1, 256))]


def on_device(texts, golds, stop=Stop.FINISHED, **options):
    """Scores texts, split into the longest pieces first, with digits after their end."""
    tokens, answers = np.full((len(texts), 1, 160), PIECES.index(b"7")), np.zeros((len(texts), 48), np.uint8)
    length = np.zeros((len(texts), 1), int)
    for row, (text, gold) in enumerate(zip(texts, golds, strict=True)):
        rest, ids = text.encode(), []
        while rest:
            index = next(i for i, piece in enumerate(PIECES) if piece and rest.startswith(piece))
            rest, ids = rest[len(PIECES[index]) :], [*ids, index, 0]
        tokens[row, 0, : len(ids)], length[row] = ids, len(ids)
        answers[row, : len(gold.encode())] = list(gold.encode())
    rollout = Rollout(
        Prompts(None, None, None, {"answer": answers}),
        tokens,
        length,
        None,
        np.arange(160) < length[..., None],
        None,
        None,
        np.full_like(length, stop),
        None,
        160,
    )
    values = jax.jit(last_number(SimpleNamespace(token_bytes=PIECES), **options).device_values)(rollout)
    return [None if np.isnan(value) else value for value in values["last_number"][:, 0].tolist()]


def last_number_of_text(texts, golds):
    return list(map(maths.last_number, texts, golds))


CASES = [
    ("84 + 56 = 140.", "140", 1),
    ("140, or rather 141", "140", 0),
    ("1140", "140", 0),
    ("1400", "140", 0),
    ("no number", "0", 0),
    ("0", "0", 1),
    ("-0", "0", 1),
    ("$12,000.50!", "12000.5", 1),
    ("12,500", "500", 0),
    ("2,7", "7", 1),
    ("037.0", "37", 1),
    ("it is .5", "0.5", 1),
    ("wait...5", "5", 1),
    ("4.5", "45", 0),
    ("1.2.3", "3", 0),
    ("it is -8", "8", 0),
    (f"it is {MINUS}8", "-8", 1),
    ("10-3", "3", 1),
    (" and so on, then -3", "-3", 1),
    ("16777217", "16777216", 0),
    ("1" + "0" * 40 + "5", "5", 0),
    ("18", "$18", 1),
    ("4", "3/4", None),
    ("4", "", None),
]


@pytest.mark.parametrize("reward", [on_device, last_number_of_text])
def test_known_cases(reward):
    texts, golds, expected = zip(*CASES, strict=True)
    assert list(zip(texts, golds, reward(texts, golds), strict=True)) == CASES
    assert set(expected) == {0, 1, None}


def test_the_jitted_reward_agrees_with_its_host_twin_on_random_text():
    rng = random.Random(0)
    alphabet = [*"001259.,-- a)$", MINUS, ",000", "12", " and so on, then -", "a long word."]
    texts = ["".join(rng.choices(alphabet, k=rng.randint(0, 10))) for _ in range(3000)]
    golds = [format(final_number(text) or 0, "f") if rng.random() < 0.7 else rng.choice(texts)[-4:] for text in texts]
    expected = last_number_of_text(texts, golds)
    assert min(expected.count(value) for value in (0, 1, None)) > 100
    assert list(zip(texts, golds, on_device(texts, golds), strict=True)) == list(
        zip(texts, golds, expected, strict=True)
    )


def test_a_response_that_was_cut_off_scores_only_if_allowed():
    assert on_device(["12"], ["12"], Stop.TOKEN_LIMIT) == [0]
    assert on_device(["12"], ["12"], Stop.TOKEN_LIMIT, require_finished=False) == [1]
