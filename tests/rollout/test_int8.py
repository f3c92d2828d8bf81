"""The sampler with 8-bit weights and cache, against plain attention on numbers that were rounded alike."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_llm as jrl
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch.algorithms import make_algorithm
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.models import policy as policies
from jaxrl_llm.models import trees
from jaxrl_llm.rollout import sizes
from tests import tiny

SAMPLING = jrl.Sampling(4, 20, narrowings=0, int8=True)


def rounded(x):
    scale = jnp.abs(x).max(axis=-1, keepdims=True) / 127
    return jnp.round(x / scale) * scale


@pytest.mark.cases(quick=["mesh"], slow=["gpu"])
@pytest.mark.parametrize(
    ("backend", "devices"), [(tiny.SMALL_BLOCKS, 4), (tiny.GPU, 1), (tiny.TPU, 1)], ids=["mesh", "gpu", "tpu"]
)
def test_logprobs_are_those_of_the_rounded_model(model, model_folder, monkeypatch, backend, devices):
    policy, params = model if devices == 1 else tiny.load(model_folder, devices=devices, fsdp=2, tensor=2)
    prompts = tiny.prompts([5, 30, 1, 12])
    rollout = jax.device_get(
        tiny.sample(replace(policy, backend=backend), params, prompts, jax.random.key(0), SAMPLING)
    )

    def gap(params):
        dense = jax.jit(lambda params, x: tiny.dense_logprobs(model[0], params, x))(params, replace(rollout, extras={}))
        return np.abs(rollout.logprobs - dense)[np.asarray(rollout.exists)]

    to_exact, attend = gap(model[1]), policies.causal_attention
    monkeypatch.setattr(policies, "causal_attention", lambda q, k, v, *rest: attend(q, rounded(k), rounded(v), *rest))
    weights = trees.map_leaves(lambda keys, x: rounded(x) if "layers" in keys and x.ndim == 2 else x, model[1])
    assert 1e-3 < to_exact.mean() < 0.05
    assert np.median(gap(weights)) < 1e-4  # A number on the edge between two integers can round either way.


def test_the_cache_takes_a_byte_a_number_and_evaluation_no_more_memory(model):
    policy = model[0]
    narrow, wide = (sizes.token_bytes(policy.sampler(int8)) for int8 in (True, False))
    assert narrow == wide // 4 + wide // policy.caches[0].head_width
    tokens = sizes.unquantized_tokens(policy, replace(SAMPLING, cache_tokens=10_000))
    assert 0 <= 10_000 * narrow + policy.sampler(True).copy_bytes - tokens * wide < wide


def test_a_config_turns_the_correction_on_unless_it_says_otherwise():
    def lacks(**keys):
        return make_algorithm(load_config("grpo", keys)).lacks_correction

    assert (lacks(), lacks(int8_sampler=True)) == (True, False)
    assert lacks(int8_sampler=True, **{"algorithm.importance_cap": 0})


@pytest.mark.slow
def test_a_run_logs_the_gap(command, model_folder, tmp_path, monkeypatch):
    tiny.train_on_one_device(monkeypatch)
    config = {"model.name": model_folder, "data.task": "arithmetic", "reward": "length"}
    config |= dict(steps=1, prompts_per_step=2, max_new_tokens=8, eval_every=0, int8_sampler=True)
    result = command("train", "grpo", f"--workdir={tmp_path}", *(f"--config.{k}={v}" for k, v in config.items()))
    assert result.status == 0, result.err
    assert "Nothing corrects" not in result.err
    assert 1e-4 < RunDirectory(tmp_path).metrics.read()[0]["logprob_gap/mean"] < 0.05
