"""The example of docs/models.md: a Flax model of the user's own."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrl_llm as jrl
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
