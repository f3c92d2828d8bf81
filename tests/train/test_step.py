import functools
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import advantages, losses, rewards
from jaxrl_llm.core.update import update
from jaxrl_llm.train import Learner
from tests import tiny

KEY = jax.random.key(0)
SAMPLING = jrl.Sampling(group_size=8, max_new_tokens=8, temperature=0.9)
EXAMPLES = jrl.envs.arithmetic(4)


@pytest.fixture(scope="module")
def prompts(model):
    return jrl.data.encode(model[0].tokenizer, EXAMPLES)


@pytest.fixture(scope="module")
def step(model):
    return jrl.make_step(model[0], jrl.recipes.grpo(kl_coef=0.01), tiny.digit_share, optax.adamw(1e-2), SAMPLING)


@pytest.fixture(scope="module")
def jitted(step):
    return jax.jit(step)


class TestTheTenLineAlgorithm:
    @pytest.fixture(scope="class")
    @staticmethod
    def example(model):
        policy, _ = model
        algorithm = jrl.Algorithm(
            advantage=advantages.group_normalised(),
            loss=losses.policy_gradient(
                ratio=losses.token_ratio, surrogate=losses.clip(0.2, 0.28), reduce=losses.token_mean
            ),
        )
        step = jrl.make_step(
            policy, algorithm, rewards.last_number(policy.tokenizer), optax.adamw(1e-2), jrl.Sampling(32, 4)
        )
        return step, jrl.data.encode(policy.tokenizer, [{"question": f"{n} + {7 - n}?", "answer": 7} for n in range(8)])

    @pytest.mark.slow
    def test_runs_under_jit_scan_and_vmap_and_learns(self, model, example):
        step, prompts = example

        def run(key):
            return jax.lax.scan(lambda state, _: step(state, prompts), step.init(model[1], key), length=40)[1]

        keys = jax.random.split(KEY, 3)
        curves = jax.jit(jax.vmap(run))(keys)
        assert (curves["reward/mean"][:, 0] < 0.1).all()
        assert (curves["reward/mean"][:, -1] > 0.8).all()
        assert len(np.unique(curves["length/mean"], axis=0)) == 3

        state, jitted = step.init(model[1], keys[1]), jax.jit(step)
        for index in range(2):
            state, metrics = jitted(state, prompts)
            chex.assert_trees_all_close(
                metrics, {name: x[1, index] for name, x in curves.items()}, rtol=1e-3, atol=1e-4
            )

    def test_is_one_program_with_no_host_callback(self, model, example):
        step, prompts = example
        state = step.init(model[1], KEY)
        assert "callback" not in jax.jit(step).lower(state, prompts).as_text()

        def calls_back(rollout):
            return jax.pure_callback(np.float32, jax.ShapeDtypeStruct((8, 32), "float32"), rollout.length)

        assert "callback" in jax.jit(replace(step, reward=rewards.jitted(calls_back))).lower(state, prompts).as_text()


def test_law_1_sampler_and_trainer_agree_at_every_step(model, step, jitted, prompts):
    state, history = step.init(model[1], KEY), []
    for _ in range(15):
        state, metrics = jitted(state, prompts)
        history.append(metrics)
        assert metrics["update/skipped"] == 0
        assert metrics["logprob_gap/max"] < 1e-3
    assert history[0]["kl"] < 1e-8 < 0.1 < history[-1]["kl"]
    assert history[-1]["reward/mean"] > history[0]["reward/mean"] + 0.3
    chex.assert_trees_all_equal(state.models["reference"].params, model[1])


def test_the_gap_shows_a_trainer_at_the_wrong_temperature(model, step, prompts):
    _, metrics = replace(step, learner=Learner(model[0], temperature=1.0))(step.init(model[1], KEY), prompts)
    assert metrics["logprob_gap/max"] > 0.05


@pytest.mark.slow
def test_bfloat16_logs_its_gap_and_keeps_updates_too_small_for_it(model_folder, prompts):
    policy, params = tiny.load(model_folder, "bfloat16")
    step = jrl.make_step(policy, jrl.recipes.grpo(importance_cap=2.0), tiny.digit_share, optax.adam(1e-5), SAMPLING)
    state, metrics = jax.jit(step)(step.init(params, KEY), prompts)
    assert 0 <= metrics["logprob_gap/mean"] <= metrics["logprob_gap/max"] < 0.2
    before, after = (tree["model"]["layers"][0]["mlp"]["up_proj"]["weight"] for tree in (params, state.params))
    assert np.median(np.abs(after - before)) == pytest.approx(1e-5, rel=0.01)


@pytest.mark.parametrize("mesh", [dict(), dict(devices=4, fsdp=2, tensor=2)], ids=["one_device", "mesh"])
def test_law_4_a_step_compiles_once_and_returns_the_layout_it_took(model_folder, mesh):
    policy, params = tiny.load(model_folder, **mesh)
    step = jrl.make_step(policy, jrl.recipes.grpo(), tiny.digit_share, optax.adamw(1e-3), SAMPLING)
    dataset = jrl.data.Dataset(policy.tokenizer, [{"prompt": "7" * length} for length in (4, 6, 10, 12, 1)])
    state, jitted = step.init(params, KEY), jax.jit(step, donate_argnums=0)
    for indices in ([0, 1], [2, 3], [4]):
        previous, (state, _) = state, jitted(state, dataset.batch(indices, size=2))
    assert jitted._cache_size() == 1
    assert all(x.is_deleted() for x in jax.tree.leaves(previous.params))
    assert not any(x.is_deleted() for x in jax.tree.leaves(params))
    layout = functools.partial(jax.tree.map, lambda x: (x.shape, x.dtype, x.sharding))
    assert layout(state) == layout(step.abstract_state())
    moment = state.opt_state[0].mu["model"]["embed_tokens"]["weight"]
    assert moment.addressable_shards[0].data.size * policy.mesh.size == moment.size


@pytest.mark.parametrize(
    "poison",
    [lambda x: x * jnp.nan, lambda x: jnp.sqrt(x - jax.lax.stop_gradient(x))],
    ids=["nan_loss", "finite_loss_with_infinite_gradient"],
)
def test_law_5_a_non_finite_gradient_changes_neither_weights_nor_optimiser(model, step, poison):
    algorithm = jrl.Algorithm(
        advantages.group_normalised(), lambda outputs, batch: (poison(outputs["logprobs"].sum()), {})
    )
    before = step.init(model[1], KEY)
    after, metrics = jax.jit(functools.partial(update, step.learner, algorithm, step.optimizer))(
        before, tiny.random_batch()
    )
    chex.assert_trees_all_equal((after.params, after.opt_state), (before.params, before.opt_state))
    assert (metrics["update/rejected"], after.step) == (1, 1)


def test_law_5_a_failed_reward_is_not_a_reward_of_zero(model, step, prompts):
    state = step.init(model[1], KEY)
    rollout, _ = jax.jit(step.collect)(state, prompts)
    values = {"digit_share": jnp.tile(jnp.array([3, jnp.nan, 1, 1, 3, jnp.inf, 1, 3]), (4, 1))}
    batch = jax.jit(step.prepare)(state, step.batch(rollout, values))[1]
    np.testing.assert_allclose(
        batch.advantages[0, :, 0], np.array([1, 0, -1, -1, 1, 0, -1, 1]) / np.sqrt(1.2), rtol=1e-5
    )
    assert not batch.mask[:, [1, 5]].any()
    _, metrics = jax.jit(step.learn)(state, step.pool(rollout, values))
    assert (metrics["reward/mean"], metrics["reward/unscored"], metrics["update/rejected"]) == (2, 8, 0)


def test_masking_truncated_responses_keeps_their_rewards_in_the_baseline(model, step, prompts):
    state = step.init(model[1], KEY)
    collected = jax.jit(step.collect)(state, prompts)
    plain, masked = (
        replace(step, algorithm=jrl.recipes.grpo(mask_truncated=masks)).prepare(state, step.batch(*collected))[1]
        for masks in (False, True)
    )
    finished = collected[0].finished[..., None]
    assert 0 < finished.mean() < 1
    np.testing.assert_array_equal(masked.mask, plain.mask & finished)
    np.testing.assert_array_equal(masked.advantages, plain.advantages)


def test_several_updates_match_dense_updates_against_fixed_old_logprobs(model, step):
    policy, params = model
    algorithm, optimizer = (
        jrl.recipes.grpo(reduce=losses.token_mean, update_epochs=2, minibatches=2),
        optax.sgd(0.3),
    )
    batch = replace(tiny.random_batch(), old_logprobs=None)
    start = replace(step, algorithm=algorithm, optimizer=optimizer).init(params, KEY)
    state, metrics = jax.jit(functools.partial(update, Learner(policy), algorithm, optimizer))(start, batch)

    batch, expected, values = replace(batch, old_logprobs=tiny.dense_logprobs(policy, params, batch)), params, []
    for part in (slice(0, 2), slice(2, 4)) * 2:
        value, grads = tiny.dense_gradient(
            policy, expected, jax.tree.map(lambda x, p=part: x[p], batch), algorithm.loss
        )
        expected, values = optax.tree.add_scale(expected, -0.3, grads), [*values, value]
    assert tiny.relative_distance(optax.tree.sub(state.params, params), optax.tree.sub(expected, params)) < 1e-4
    assert metrics["loss"] == pytest.approx(np.mean(values), rel=1e-4)
    assert metrics["clip_fraction"] > 0
    assert state.step == 1


def test_a_host_reward_gives_the_step_of_its_jitted_twin(model, step, jitted, prompts):
    def count_digits(completions, **columns):
        return [sum(map(str.isdigit, text)) / 8 for text in completions]

    on_host, state = replace(step, reward=rewards.host(count_digits)), step.init(model[1], KEY)
    (found, metrics), (expected, twin) = on_host(state, prompts, EXAMPLES), jitted(state, prompts)
    chex.assert_trees_all_close(metrics, twin, rtol=1e-4, atol=1e-5)
    assert tiny.relative_distance(found.opt_state[0].mu, expected.opt_state[0].mu) < 1e-4
    with pytest.raises(jrl.UserError, match=r"count_digits.*without `jax.jit`"):
        jax.jit(on_host)(state, prompts)


@pytest.mark.parametrize(("settings", "cause"), [(dict(group_size=1), "at least 2"), (dict(temperature=0), "the same")])
def test_sampling_that_cannot_teach_is_refused(model, settings, cause):
    with pytest.raises(jrl.UserError, match=cause):
        jrl.make_step(model[0], jrl.recipes.grpo(), tiny.digit_share, optax.sgd(1), jrl.Sampling(**settings))
