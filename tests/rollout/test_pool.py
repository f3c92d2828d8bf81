"""The pool of cache pages: its size changes no token, and the scheduler keeps it full."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl_llm import Sampling, kernels
from jaxrl_llm.extras import EVICTIONS, SAMPLER_PASSES
from jaxrl_llm.rollout import scheduler
from jaxrl_llm.rollout.engine import Engine
from jaxrl_llm.rollout.sizes import Sizes
from tests import tiny

KEY = jax.random.key(0)
SAMPLING = Sampling(group_size=6, max_new_tokens=40, temperature=0.8, narrowings=0)
PROMPTS = tiny.prompts([5, 70, 1, 0, 33, 12, 64, 65, 2, 9, 20])
RELEASED = json.loads((Path(__file__).parents[1] / "fixtures" / "released_tokens.json").read_text())
"""What the first release sampled from the tiny model for `PROMPTS` with `KEY`, plainly and with top-k and top-p."""


def responses(rollout):
    rollout = jax.device_get(rollout)
    return [rollout.tokens[at][: rollout.length[at]].tolist() for at in np.ndindex(rollout.length.shape)]


@pytest.mark.cases(quick=["ample", "one_response", "mesh", "drafts"], slow=["gpu", "tpu"])
@pytest.mark.parametrize(
    ("backend", "devices", "settings"),
    [
        pytest.param(kernels.CPU, 1, dict(), id="ample"),
        pytest.param(tiny.SMALL_BLOCKS, 1, dict(cache_tokens=1), id="one_response"),
        pytest.param(tiny.SMALL_BLOCKS, 4, dict(cache_tokens=450), id="mesh"),
        pytest.param(tiny.GPU, 1, dict(cache_tokens=400, narrowings=2), id="gpu"),
        pytest.param(tiny.TPU, 1, dict(cache_tokens=250, slots=16), id="tpu"),
        pytest.param(tiny.SMALL_BLOCKS, 4, dict(cache_tokens=450, draft_tokens=3), id="drafts"),
        pytest.param(replace(tiny.GPU, fewest_slots=64), 1, dict(narrowings=1), id="gpu_tail"),
        pytest.param(tiny.TPU, 1, dict(cache_tokens=250, slots=16, draft_tokens=2), id="tpu_drafts"),
    ],
)
def test_every_pool_gives_the_tokens_of_the_first_release(model, model_folder, backend, devices, settings):
    policy, params = model if devices == 1 else tiny.load(model_folder, devices=devices, fsdp=2, tensor=2)
    rollout = tiny.sample(replace(policy, backend=backend), params, PROMPTS, KEY, replace(SAMPLING, **settings))
    assert responses(rollout) == RELEASED["plain"]
    if "cache_tokens" in settings:
        assert rollout.extras[EVICTIONS].sum() > 0, "the pool must run out"
    rollout = jax.device_get(rollout)
    if "draft_tokens" in settings or backend.fewest_slots == 64:
        assert rollout.extras[SAMPLER_PASSES].sum() < rollout.length.sum(), "some guesses must be right"
    dense = jax.jit(tiny.dense_logprobs, static_argnums=(0, 3))(*model, replace(rollout, extras={}), 0.8)
    np.testing.assert_allclose(rollout.logprobs, np.where(rollout.exists, dense, 0), atol=1e-4)


def test_top_k_and_top_p_give_the_tokens_of_the_first_release(model):
    rollout = tiny.sample(*model, PROMPTS, KEY, replace(SAMPLING, top_k=12, top_p=0.85))
    assert responses(rollout) == RELEASED["truncated"]


def long_tailed(rng, shape, limit):
    """Log-normal lengths whose median is an eighth of the limit."""
    return np.clip(rng.lognormal(np.log(limit / 8), 1.0, shape), 1, limit).astype(np.int32)


@pytest.mark.slow
def test_the_pool_stays_four_fifths_full_while_responses_wait(model):
    policy = replace(model[0], backend=tiny.GPU, tokenizer=replace(model[0].tokenizer, stop_ids=())).for_sampling
    sampling, rng = Sampling(8, 256, cache_tokens=1024, narrowings=0), np.random.default_rng(0)
    prompts, lengths = tiny.prompts(rng.integers(8, 32, 16), 32), long_tailed(rng, 16 * 8, 256)
    record, usage = jax.jit(lambda: Engine(policy, model[1], prompts, KEY, sampling, jax.numpy.array(lengths)).run())()
    np.testing.assert_array_equal(record.length, lengths, "no response is cut short")
    assert usage.steps[0] > 100
    assert usage.fill[0] / usage.steps[0] >= 0.8


@pytest.mark.parametrize("backend", [tiny.SMALL_BLOCKS, tiny.GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("cache_tokens", [1, 300, 1000])
def test_the_scheduler_shares_no_page_and_always_moves(model, backend, cache_tokens):
    sampling = Sampling(4, 96, cache_tokens=cache_tokens)
    sizes = Sizes.of(replace(model[0], backend=backend), sampling, 12, 40)
    reschedule = jax.jit(functools.partial(scheduler.reschedule, sizes))
    for seed in range(3):
        rng, schedule = np.random.default_rng(seed), scheduler.Schedule.empty(sizes)
        prompt, limit = rng.integers(0, 40, (1, 12)), rng.integers(0, 97, (1, 12, 4))
        length = np.zeros_like(limit)
        while (length < limit).any():
            schedule, _ = jax.device_get(reschedule(schedule, scheduler.Progress(prompt, length, limit)))
            assert 0 < schedule.running.sum() <= sizes.widths[schedule.width].slots
            held = schedule.table[schedule.table != kernels.NO_PAGE]
            assert len(set(held)) == len(held) and held.min() >= 0 and held.max() < sizes.pages
            length = np.minimum(length + sizes.stride * schedule.running, limit)
            tokens = np.concatenate([prompt * schedule.running.any(axis=2), (length * schedule.running)[0]], axis=None)
            np.testing.assert_array_equal((schedule.table[0] != kernels.NO_PAGE).sum(axis=1), -(-tokens // sizes.page))
