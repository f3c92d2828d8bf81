"""LoRA and the value head."""

import functools
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import losses, readouts
from jaxrl_llm.models import LoRA, export, export_adapter
from jaxrl_llm.train import Learner
from tests import tiny


def load(folder, dtype="float32", devices=1, **options):
    return jrl.models.load(folder, dtype, jrl.parallel.make_mesh(devices=jax.devices()[:devices]), **options)


@pytest.mark.slow
def test_training_moves_only_the_adapter_and_measures_kl_from_the_model_without_it(model, model_folder):
    policy, params = load(model_folder, lora=LoRA(2, 4))
    policy = replace(policy, backend=replace(policy.backend, scan_layers=True))
    optimizer, prompts = optax.adamw(2e-2, weight_decay=0.1), tiny.prompts([4, 9, 2])
    step = jrl.make_step(policy, jrl.recipes.grpo(kl_coef=0.01), tiny.digit_share, optimizer, jrl.Sampling(8, 8))
    state, jitted, history = step.init(params, jax.random.key(0)), jax.jit(step), []
    for _ in range(15):
        state, metrics = jitted(state, prompts)
        history.append(metrics)
        assert metrics["logprob_gap/max"] < 1e-3
    assert history[0]["kl"] < 1e-8 < 0.05 < history[-1]["kl"]
    assert history[-1]["reward/mean"] > history[0]["reward/mean"] + 0.2
    trained, frozen = policy.split(state.params)
    chex.assert_trees_all_equal(frozen, model[1])
    chex.assert_trees_all_equal_shapes(state.opt_state[0].mu, trained)
    chex.assert_trees_all_equal_shapes(state.models["reference"].params, trained)

    batch = jax.jit(lambda state: step.prepare(state, step.batch(*step.collect(state, prompts)))[1])(state)
    expected = jax.jit(tiny.dense_logprobs, static_argnums=0)(*model, batch)
    np.testing.assert_allclose(batch.ref_logprobs[batch.mask], expected[batch.mask], atol=1e-4)


def test_the_adapter_gets_the_dense_gradient_on_a_mesh(model_folder):
    policy, params = load(model_folder, devices=4, lora=LoRA(2, 4, ("v_proj", "down_proj")))
    params, batch, loss = jax.tree.map(lambda x: x + 0.05, params), tiny.random_batch(), jrl.recipes.grpo().loss
    found = jax.jit(functools.partial(Learner(policy).gradient, loss=loss))(params, batch).grads
    alone = load(model_folder, lora=policy.network.lora)[0]
    assert (
        tiny.relative_distance(
            found, alone.split(tiny.dense_gradient(alone, jax.device_get(params), batch, loss)[1])[0]
        )
        < 1e-4
    )


def test_merging_adds_alpha_over_rank_times_b_a(model_folder, tmp_path):
    policy, params = load(model_folder, lora=LoRA(1, 2, ("q_proj",)))
    params["model"]["layers"][0]["self_attn"]["q_proj"] = {
        "weight": jnp.eye(32),
        "lora_A": {"weight": jnp.zeros((1, 32)).at[0, :2].set(jnp.array([1, 2]))},
        "lora_B": {"weight": jnp.zeros((32, 1)).at[0].set(1)},
    }
    export(policy, params, tmp_path / "out", shard_bytes=5000)
    merged = tiny.load(tmp_path / "out")[1]["model"]["layers"][0]["self_attn"]["q_proj"]["weight"]
    np.testing.assert_array_equal(merged[:2, :2], [[3, 4], [0, 1]])


def test_an_adapter_depends_on_the_seed_and_not_on_the_mesh_and_frozen_weights_are_narrow(model_folder):
    policy, first = load(model_folder, "bfloat16", lora=LoRA(2))
    _, sharded = load(model_folder, "bfloat16", devices=4, lora=LoRA(2))
    chex.assert_trees_all_equal(jax.device_get(first), jax.device_get(sharded))
    trained, frozen = policy.split(first)
    assert tiny.relative_distance(policy.split(load(model_folder, lora=LoRA(2), seed=1)[1])[0], trained) > 1
    assert {x.dtype.name for x in jax.tree.leaves(trained)} == {"float32"}
    assert {x.dtype.name for x in jax.tree.leaves(frozen) if x.ndim > 1} == {"bfloat16"}


def test_what_cannot_be_adapted_or_exported_is_refused(model, tmp_path):
    with pytest.raises(jrl.UserError, match="cannot adapt lm_head"):
        LoRA(targets=("lm_head",))
    with pytest.raises(jrl.UserError, match="only experts have them"):
        load(tiny.write_model(tmp_path / "experts", model_type="qwen3_moe"), lora=LoRA(targets=("up_proj",)))
    with pytest.raises(jrl.UserError, match="no LoRA adapter"):
        export_adapter(*model, tmp_path / "out", "base")


def test_a_value_head_is_trained_through_its_readout_and_survives_export(model, model_folder, tmp_path):
    def squared_error(outputs, batch):
        return losses.token_mean(jnp.square(outputs["value"] - 2), batch), {}

    loss, batch = losses.Loss(squared_error, {"value": readouts.value}, separable=True), tiny.random_batch()
    policy, params = load(model_folder, value_head=True)
    gradient = jax.jit(functools.partial(Learner(policy).gradient, loss=loss))
    first = gradient(params, batch)
    assert (first.loss, first.grads["value_head"]["bias"][0]) == pytest.approx((4, -4), rel=1e-5)
    params = optax.tree.add_scale(params, -0.05, first.grads)
    second = gradient(params, batch)
    assert second.loss < 3.5
    assert optax.tree.norm(second.grads["model"]) > 0

    export(policy, params, tmp_path / "out")
    chex.assert_trees_all_equal(load(tmp_path / "out", value_head=True)[1], params)
    assert "value_head" not in load(tmp_path / "out")[1]
    with pytest.raises(jrl.UserError, match="no value head"):
        Learner(model[0]).gradient(model[1], batch, loss)
