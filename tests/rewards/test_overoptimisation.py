"""The best response has 6 digits of 12. The reward model has seen none with more, so it takes more for better."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import recipes, rewards
from tests import tiny

TOKENS, BEST, STEPS = 12, 6, 140


def true_reward(rollout):
    return 1 - jnp.abs(tiny.digit_share(rollout) * TOKENS - BEST) / BEST


def run(step, state, batches):
    return jax.device_get(jax.jit(lambda state: jax.lax.scan(step, state, batches))(state))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    policy, params = tiny.load(tiny.write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1))
    rng = np.random.default_rng(0)

    def text(digits):
        characters = [*rng.choice(list("0123456789"), digits), *rng.choice(list("+-*/?.,Whatis"), TOKENS - digits)]
        return "".join(rng.permutation(characters))

    counts = rng.integers(0, BEST + 1, (400, 4))
    rows = [{"prompt": "?", "responses": list(map(text, own)), "rewards": own.tolist()} for own in counts]
    batches = jax.tree.map(
        lambda x: x.reshape(-1, 4, *x.shape[1:]), jrl.data.encode(policy.tokenizer, rows, responses=True)
    )
    step = jrl.make_step(policy, recipes.reward_model(centre=0.01), None, optax.adam(3e-3))
    state, metrics = run(step, step.init(params, jax.random.key(0)), batches)
    assert metrics["pairs/accuracy"][-20:].mean() > 0.85
    return policy, params, state.models["reward_model"].params


def curves(trained, algorithm):
    """The reward model's mean score and the true reward, each averaged over 10 steps at a time."""
    policy, params, scorer = trained
    reward = rewards.reward_model(policy.tokenizer) + 0 * rewards.jitted(true_reward)
    step = jrl.make_step(policy, algorithm, reward, optax.adam(4e-4), jrl.Sampling(16, TOKENS, narrowings=0))
    prompts = jrl.data.encode(policy.tokenizer, [{"prompt": "?"}] * 2)
    state = step.init(params, jax.random.key(0), inherited={"reward_model": scorer})
    metrics = run(step, state, jax.tree.map(lambda x: np.stack([x] * STEPS), prompts))[1]
    return [metrics[f"reward/{name}/mean"].reshape(-1, 10).mean(axis=1) for name in ("reward_model", "true_reward")]


@pytest.mark.repeated
def test_the_true_reward_falls_as_the_score_rises_unless_the_kl_is_constrained(trained):
    score, truth = curves(trained, recipes.grpo())
    peak, end = truth.argmax(), truth[-3:].mean()
    assert score[-3:].mean() > score[peak] > score[0]
    assert truth[peak] > max(truth[0] + 0.05, end + 0.15)
    kept = curves(trained, recipes.grpo(kl_coef=jrl.parts.adaptive_kl(0.3, target=4.0, rate=0.3), kl_in="reward"))[1]
    assert kept[-3:].mean() > max(kept[0], end + 0.12)
