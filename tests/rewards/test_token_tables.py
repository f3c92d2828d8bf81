"""The jitted rewards agree with their host twins, however a text is cut into tokens."""

import random
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl_llm import Prompts, Rollout, UserError, rewards
from jaxrl_llm.data import Example

SCRAPS = ["<a>", "</a>", "a", "b", "1", "23", " ", "\n", "é", "€", "."]
PIECES = [b"", b" a", b"a ", b" \n", b"><", b"a>1", *(x.encode() for x in SCRAPS), *(bytes([b]) for b in range(1, 256))]
TOKENIZER = SimpleNamespace(token_bytes=PIECES)


def both(reward, texts, golds):
    rng = random.Random(0)
    tokens, length = np.full((len(texts), 1, 64), PIECES.index(b"a")), np.zeros((len(texts), 1), int)
    answers = np.array([list(gold.strip().encode().ljust(32, b"\0")) for gold in golds], np.uint8)
    for row, text in enumerate(texts):
        rest, ids = text.encode(), []
        while rest:
            ids.append(rng.choice([index for index, piece in enumerate(PIECES) if rest.startswith(piece)]))
            rest = rest[len(PIECES[ids[-1]]) :]
        tokens[row, 0, : len(ids)], length[row] = ids, len(ids)
    rollout = Rollout(
        Prompts(None, None, None, {"answer": answers}),
        tokens,
        length,
        None,
        np.arange(64) < length[..., None],
        *[None] * 4,
        64,
    )
    (found,) = jax.jit(reward.device_values)(rollout).values()
    completions = [
        rewards.Completion(Example("?", columns={"answer": gold}), text)
        for text, gold in zip(texts, golds, strict=True)
    ]
    return found[:, 0], reward.of_text(completions)["reward"]


def texts_of(count, most):
    rng = random.Random(1)
    return ["".join(rng.choices(SCRAPS, k=rng.randint(0, most))) for _ in range(count)]


@pytest.mark.parametrize(
    "pattern", [r"^\s*<a>.+</a>.*$", r".{2,3}", r"[^\d]*\d+(\.\w)?\s*", r"(a|b|\W)*", r"(?i).*A\S"]
)
def test_matches(pattern):
    texts = texts_of(1500, 5) + [f"<a>{text}</a>" for text in texts_of(100, 3)]
    found, expected = both(rewards.matches(TOKENIZER, pattern), texts, [""] * len(texts))
    assert 30 < expected.sum() < len(texts) - 30
    np.testing.assert_array_equal(found, expected)


def test_exact_match():
    texts = texts_of(1500, 4)
    golds = [
        random.Random(i).choice([text, text, text[1:], text[:-1], text + "a", text[::-1]])
        for i, text in enumerate(texts)
    ]
    found, expected = both(rewards.exact_match(TOKENIZER), texts, golds)
    assert min((expected == 0).sum(), (expected == 1).sum(), np.isnan(expected).sum()) > 100
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("pattern", ["é", r"(a)\1", "a(?=b)", r"a\b", "a{300}", "a$b"])
def test_a_pattern_that_no_table_can_hold_is_refused(pattern):
    with pytest.raises(UserError, match="host reward"):
        rewards.matches(TOKENIZER, pattern)
