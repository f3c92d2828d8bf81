"""The example of docs/models.md: a Flax model of the user's own."""

import functools
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrl_llm as jrl
from jaxrl_llm.train import Learner
from tests import tiny


@pytest.fixture(scope="module")
def example(model_folder):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    code = page.split("## Your own Flax model")[1].split("```python")[1].split("```")[0]
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_folder)), names := {})
    return names


@pytest.mark.slow
def test_it_trains_on_a_mesh_and_sampler_and_trainer_agree(example):
    policy, params, prompts = example["policy"], example["params"], tiny.prompts([4, 9, 2])
    assert policy.mesh.size == 4
    step = jrl.make_step(policy, jrl.recipes.grpo(), tiny.digit_share, optax.adam(3e-3), jrl.Sampling(8, 8))
    state, jitted, rewards = step.init(params, jax.random.key(0)), jax.jit(step), []
    for _ in range(15):
        state, metrics = jitted(state, prompts)
        rewards.append(float(metrics["reward/mean"]))
        assert metrics["logprob_gap/max"] < 1e-3
    assert rewards[-1] > rewards[0] + 0.3

    model = nnx.clone(example["model"])
    nnx.update(model, jax.device_get(state.params))
    hidden = model(prompts.tokens, np.arange(9)[None], lambda *x: jax.nn.dot_product_attention(*x, is_causal=True))
    np.testing.assert_allclose(model.embed.attend(hidden), jax.jit(policy)(state.params, prompts.tokens), atol=1e-4)


class Hybrid(nnx.Module):
    """Recurrence comes first, though its cache comes last."""

    def __init__(self, rngs):
        self.table, self.project = nnx.Embed(32, 16, rngs=rngs), nnx.Linear(16, 36, rngs=rngs)
        self.filters = nnx.Param(rngs.normal((3, 28)))

    def __call__(self, tokens, positions, attend, recur):
        x = self.table(tokens)
        query, key, value, decay, write = jnp.split(3 * self.project(x), [6, 12, 28, 32], axis=-1)
        heads = [y.reshape(*tokens.shape, count, -1) for y, count in [(query, 2), (key, 2), (value, 4)]]
        y = recur(*heads, -0.1 * jax.nn.softplus(decay), jax.nn.sigmoid(write), self.filters[...])
        return x + (y + attend(y, y, y)).reshape(x.shape)


def recur_as_the_manual_says(query, key, value, log_decay, strength, filters):
    rows, length = key.shape[:2]
    channels = np.concatenate([x.reshape(rows, length, -1) for x in (query, key, value)], axis=-1)
    channels = np.pad(channels, [(0, 0), (2, 0), (0, 0)])
    state, outputs = np.zeros((rows, 4, 3, 4)), []
    for at in range(length):
        q, k, v = np.split(jax.nn.silu((channels[:, at : at + 3] * filters).sum(axis=1)), [6, 12], axis=-1)
        q, k = (x.reshape(rows, 2, 3).repeat(2, axis=1) for x in (q, k))
        q, k = (x / np.sqrt((x**2).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
        state = state * np.exp(log_decay[:, at, :, None, None])
        error = v.reshape(rows, 4, 4) - np.einsum("rhk,rhkv->rhv", k, state)
        state = state + np.einsum("rh,rhk,rhv->rhkv", strength[:, at], k, error)
        outputs.append(np.einsum("rhk,rhkv->rhv", q / np.sqrt(3), state))
    return jnp.stack(outputs, axis=1)


@pytest.mark.slow
def test_recurrent_layers_fork_from_the_prompt_in_the_sampler_and_the_update(model):
    hybrid, prompts = Hybrid(nnx.Rngs(0)), tiny.prompts([9, 9])
    mesh = jrl.parallel.make_mesh(devices=jax.devices()[:1])
    policy, params = jrl.models.wrap(hybrid, model[0].tokenizer, "table.embedding", mesh=mesh)
    causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    expected = hybrid.table.attend(hybrid(prompts.tokens, None, causal, recur_as_the_manual_says))
    known = len(tiny.VOCABULARY)
    np.testing.assert_allclose(jax.jit(policy)(params, prompts.tokens)[..., :known], expected[..., :known], atol=1e-4)

    rollout = tiny.sample(policy, params, prompts, jax.random.key(0), jrl.Sampling(3, 12))
    dense = jax.jit(tiny.dense_logprobs, static_argnums=0)(policy, params, replace(rollout, extras={}))
    np.testing.assert_allclose(rollout.logprobs, np.where(rollout.exists, dense, 0), atol=1e-4)

    batch, loss = tiny.random_batch(), jrl.recipes.grpo().loss
    found = jax.jit(functools.partial(Learner(policy).gradient, loss=loss))(params, batch)
    assert tiny.relative_distance(found.grads, tiny.dense_gradient(policy, params, batch, loss)[1]) < 1e-4


def test_filters_of_the_wrong_shape_are_named(model):
    hybrid = Hybrid(nnx.Rngs(0))
    hybrid.filters = nnx.Param(hybrid.filters[...].T)
    with pytest.raises(jrl.UserError, match=r"`recur` takes.*\(28, 3\)"):
        jrl.models.wrap(hybrid, model[0].tokenizer, "table.embedding")


@pytest.mark.parametrize(
    ("body", "head", "message"),
    [
        (lambda x, attend: x, "table.embedding", "never called `attend`"),
        (lambda x, attend: attend(x, x, x), "table.embedding", "takes a query"),
        (lambda x, attend: x[..., :3], "table.embedding", "not logits"),
        (lambda x, attend: x, "table.embeding", "Did you mean 'table.embedding'"),
    ],
)
def test_a_broken_contract_is_named(model, body, head, message):
    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Embed(32, 8, rngs=nnx.Rngs(0))

        def __call__(self, tokens, positions, attend):
            return body(self.table(tokens), attend)

    with pytest.raises(jrl.UserError, match=message):
        jrl.models.wrap(Model(), model[0].tokenizer, head)
