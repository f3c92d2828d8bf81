"""Law 2, split invariance: packing, sharing, skipping, chunking and sharding all give the plain dense gradient."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import Microbatching, losses
from jaxrl_llm.core.packing import pack
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.train import Learner
from tests import tiny

BATCH = replace(tiny.random_batch(), reward=jrl.Score.of(np.random.default_rng(0).integers(0, 3, (4, 4))))
TEMPERATURE = 0.7


def coupled(outputs, batch):
    """Not separable: each response's gradient depends on the rest of its group. The second group has none."""
    scores = jax.nn.log_softmax(outputs["logprobs"].sum(axis=-1) / 10, axis=1)
    return -jnp.sum(scores * batch.advantages.sum(axis=-1) * (jnp.arange(4) != 1)[:, None]), {}


LOSSES = {
    "grpo": jrl.recipes.grpo().loss,
    "with_kl_and_correction": jrl.recipes.grpo(kl_coef=0.1, reduce=losses.token_mean, importance_cap=2.0).loss,
    "coupled": coupled,
    "entropy": losses.policy_gradient() + losses.targeted_entropy(1.0),
    "pairs": losses.dpo() + losses.ranking() + losses.group_preference() + losses.pairwise_clip(10.0),
    "whole_batch": losses.policy_gradient(losses.sequence_ratio, weight=losses.high_entropy(0.5))
    + losses.drift(1.0, weight=losses.high_covariance(0.1))
    + losses.outcome_regression(0.1),
    "acts_without_advantage": losses.policy_gradient(surrogate=lambda r, a, lp: -r * a + jnp.square(jnp.log(r))),
}


@functools.cache
def compiled(policy, name, microbatching):
    return jax.jit(functools.partial(Learner(policy, TEMPERATURE, microbatching).gradient, loss=LOSSES[name]))


@pytest.fixture(scope="module")
def dense(model):
    return functools.cache(lambda name: tiny.dense_gradient(*model, BATCH, LOSSES[name], TEMPERATURE))


def assert_matches(gradient, expected):
    np.testing.assert_allclose(gradient.loss, expected[0], rtol=1e-4)
    assert tiny.relative_distance(gradient.grads, expected[1]) < 1e-4


@pytest.mark.parametrize("name", LOSSES)
def test_every_kind_of_loss(model, dense, name):
    gradient = compiled(model[0], name, Microbatching(64))(model[1], BATCH)
    assert gradient.metrics["update/microbatches"] > 1
    assert_matches(gradient, dense(name))


@pytest.mark.parametrize(
    "microbatching", [Microbatching(), Microbatching(60), Microbatching(130, remat="full")], ids=str
)
def test_any_microbatch_size(model, dense, microbatching):
    name = "with_kl_and_correction"
    assert_matches(compiled(model[0], name, microbatching)(model[1], BATCH), dense(name))


@pytest.mark.parametrize(
    ("name", "fsdp", "tensor"), [("grpo", 2, 2), ("coupled", 2, 1), ("pairs", 4, 1), ("grpo", 1, 4)]
)
def test_any_mesh(model_folder, dense, name, fsdp, tensor):
    policy, params = tiny.load(model_folder, devices=4, fsdp=fsdp, tensor=tensor)
    assert_matches(compiled(policy, name, Microbatching(64))(params, BATCH), dense(name))


def test_an_on_policy_batch_needs_no_old_logprobs(model):
    batch = replace(BATCH, old_logprobs=None)
    gradient = compiled(model[0], "grpo", Microbatching(64))(model[1], batch)
    assert_matches(gradient, tiny.dense_gradient(*model, batch, LOSSES["grpo"], TEMPERATURE))
    assert gradient.metrics["clip_fraction"] == 0


@pytest.mark.parametrize(("name", "skipped"), [("grpo", 4), ("coupled", 8), ("with_kl_and_correction", 0)])
def test_responses_without_gradient_are_left_out(model, name, skipped):
    gradient = compiled(model[0], name, Microbatching(64))(model[1], BATCH)
    assert gradient.metrics["update/skipped"] == pytest.approx(skipped / 15)


def test_a_fully_masked_batch_has_zero_loss_and_gradient(model):
    gradient = compiled(model[0], "grpo", Microbatching(64))(model[1], replace(BATCH, mask=BATCH.mask & False))
    assert (gradient.loss, gradient.metrics["update/microbatches"]) == (0, 0)
    assert not any(x.any() for x in jax.tree.leaves(gradient.grads))


def test_bfloat16_gives_a_close_float32_gradient(model_folder, dense):
    policy, params = tiny.load(model_folder, "bfloat16")
    gradient = compiled(policy, "coupled", Microbatching(64))(params, BATCH)
    assert {x.dtype for x in jax.tree.leaves(gradient.grads)} == {jnp.dtype("float32")}
    assert 1e-4 < tiny.relative_distance(gradient.grads, dense("coupled")[1]) < 0.05


@pytest.mark.parametrize("seed", range(5))
def test_packing_holds_each_token_once_at_its_own_position(seed):
    batch, length = tiny.random_batch(seed=seed), 72
    selected = np.random.default_rng(seed).random((4, 4)) < 0.7
    packing = jax.jit(pack, static_argnums=2)(batch, selected, length)
    rows = jax.device_get(jax.jit(lambda: packing.rows(batch, 0, 16, length))())
    np.testing.assert_array_equal(rows.source[rows.wanted], np.flatnonzero(batch.mask & selected[..., None]))
    for tokens, group, response, position in zip(rows.tokens, *rows.ids, strict=True):
        for index in np.unique(response[(response >= 0) & (group >= 0)]):
            b, g = divmod(index, 4)
            visible = (group == b) & ((response == -1) | (response == index))
            whole = np.concatenate([batch.prompts.tokens[b, : batch.prompts.length[b]], batch.tokens[b, g]])
            np.testing.assert_array_equal(position[visible], np.arange(visible.sum()))
            np.testing.assert_array_equal(tokens[visible], whole[: visible.sum()])


def test_a_group_that_fits_in_a_row_has_its_prompt_once():
    packing = pack(BATCH, jnp.ones((4, 4), bool), 1024)
    assert (packing.starts - packing.opens).sum() == (BATCH.prompts.length - 1).sum()


def test_a_row_too_short_for_one_response_is_refused(model):
    with pytest.raises(jrl.UserError, match="at least 60"):
        Learner(model[0], microbatching=Microbatching(59)).gradient(model[1], BATCH, LOSSES["grpo"])


def test_the_update_never_holds_the_logits_of_even_one_response(model):
    """16 x 2,048 tokens with 150,000 ids, compiled and not run. All their logits would take 19.7 GB."""
    policy = replace(model[0], network=Decoder(replace(model[0].network.config, vocab_size=150_000)))
    batch = tiny.random_batch((32, 32, 32, 32), width=2048)
    program = compiled(policy, "entropy", Microbatching()).lower(policy.abstract_params, batch).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2048 * 150_000 * 4
    assert not re.search(r"\[(\d+,)*\d{4,},150000\]", program.as_text())
