"""The loop in `examples/` is the library's GRPO."""

import ast
import runpy
from pathlib import Path

import jax
import optax
import pytest

import jaxrl_llm as jrl
from docs.public import public
from tests import tiny

SCRIPT = Path(__file__).parents[2] / "examples" / "grpo_from_scratch.py"


def test_it_uses_only_public_names():
    attributes = (ast.unparse(x) for x in ast.walk(ast.parse(SCRIPT.read_text())) if isinstance(x, ast.Attribute))
    used = {name for name in attributes if name.startswith("jrl.") and "(" not in name}
    names = [path for path, _ in public()]
    assert len(used) > 10
    assert [x for x in used if not any(path == x or path.startswith(f"{x}.") for path in names)] == []


@pytest.mark.slow
@pytest.mark.usefixtures("small")
def test_its_gradient_is_that_of_the_librarys_step(one_layer, monkeypatch):
    def recording(learning_rate):
        """An optimiser whose new weights are the gradient."""
        return optax.GradientTransformation(
            lambda params: (), lambda grads, state, params: (jax.tree.map(lambda g, x: g - x, grads, params), state)
        )

    reward = jrl.rewards.jitted(lambda rollout: rollout.tokens[..., 0] % 2, "last_number")
    monkeypatch.setattr(jrl.rewards, "last_number", lambda tokenizer: reward)
    monkeypatch.setattr("optax.adamw", recording)
    monkeypatch.setattr("optax.clip_by_global_norm", lambda norm: optax.identity())
    found = runpy.run_path(SCRIPT)["train"](one_layer, steps=1, prompts_per_step=2, max_new_tokens=5)

    policy, params = jrl.models.load(one_layer)
    dataset, sampling = jrl.data.Dataset(policy.tokenizer, jrl.envs.arithmetic(2)), jrl.Sampling(8, 5, narrowings=0)
    step = jrl.make_step(policy, jrl.recipes.grpo(), reward, recording(0), sampling)

    @jax.jit
    def learned(state):
        rollout = jrl.rollout.sample(policy, params, dataset.batch(dataset.indices(0, 2)), jax.random.key(0), sampling)
        return step.learn(state, step.pool(rollout, reward.device_values(rollout)))

    expected, metrics = learned(step.init(params, jax.random.key(0)))
    assert metrics["grad_norm"] > 0.1
    assert tiny.relative_distance(found, expected.params) < 1e-3
