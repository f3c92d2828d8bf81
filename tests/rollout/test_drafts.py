"""Speculative decoding. `test_pool.py` shows that it changes no token in any layout of the cache."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxrl_llm import Sampling, kernels
from jaxrl_llm.core.metrics import rollout_metrics
from jaxrl_llm.rewards.batches import to_batch
from jaxrl_llm.rollout.drafts import LONGEST_MATCH, NO_TOKEN, draft
from jaxrl_llm.rollout.sizes import Sizes
from tests import tiny


def by_search(text, recent, count):
    for size in range(len(recent), 0, -1):
        end = recent[-size:]
        starts = [n for n in range(size, len(text)) if text[n - size : n] == end and text[n] != NO_TOKEN]
        if starts and NO_TOKEN not in end:
            rest = [*text[starts[-1] :], NO_TOKEN]
            return (rest[: rest.index(NO_TOKEN)] + [NO_TOKEN] * count)[:count]
    return [NO_TOKEN] * count


def test_a_draft_follows_the_last_of_the_longest_matches():
    rng = np.random.default_rng(0)
    texts, recents = rng.integers(-1, 4, (300, 40)), rng.integers(-1, 5, (300, LONGEST_MATCH))
    found = jax.jit(jax.vmap(lambda text, recent: draft(text, recent, 3)))(texts, recents)
    assert found.tolist() == [by_search(*pair, 3) for pair in zip(texts.tolist(), recents.tolist(), strict=True)]


def test_a_policy_that_repeats_itself_takes_few_passes_and_keeps_its_budgets(model):
    prompts, budget = tiny.prompts([5, 30, 1, 12]), np.arange(21, 37).reshape(4, 4)
    sampling = Sampling(4, 36, temperature=0.3, top_k=3, replay_cutoff=True, narrowings=0)
    plain, guessed = (
        tiny.sample(*model, prompts, jax.random.key(0), replace(sampling, draft_tokens=n), budget) for n in (0, 4)
    )
    for name in ("tokens", "length", "stop"):
        np.testing.assert_array_equal(getattr(guessed, name), getattr(plain, name))
    np.testing.assert_allclose(guessed.logprobs, plain.logprobs, atol=1e-4)
    np.testing.assert_allclose(guessed.extras["cutoffs"], plain.extras["cutoffs"], atol=1e-4)
    values = {"reward": np.zeros((4, 4), np.float32)}
    metrics = jax.jit(lambda x: rollout_metrics(x, to_batch(None, x, values, 36)))(guessed)
    assert metrics["sampler/tokens_per_pass"] > 1.2


@pytest.mark.parametrize(
    ("backend", "prompts", "expected"),
    [
        (kernels.CPU, 64, [(64, 0), (32, 0), (16, 0)]),
        (kernels.TPU, 64, [(256, 0), (128, 0), (32, 3)]),
        (kernels.TPU, 8, [(64, 1), (32, 3)]),
        (kernels.TPU, 1, [(8, 3)]),
    ],
)
def test_by_default_only_passes_with_few_tokens_guess(model, backend, prompts, expected):
    sizes = Sizes.of(replace(model[0], backend=backend).for_sampling, Sampling(8, 512), prompts, 64)
    assert [(width.slots, width.drafts) for width in sizes.widths] == expected
