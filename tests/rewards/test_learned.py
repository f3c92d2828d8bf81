"""Reward models: in packed rows, in the step and on the host, against one plain causal pass over each text."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import UserError, losses, rewards
from jaxrl_llm.data import contexts
from jaxrl_llm.launch.scoring import score_file
from jaxrl_llm.models.policy import causal_attention
from jaxrl_llm.parts import REWARD_MODEL, ScoreHead
from jaxrl_llm.responses import stored_rollout
from tests import tiny

REFERENCE = " is {answer}"
ROWS = [
    {"question": "What is 12 + 5?", "answer": "17", "responses": ["17.", "1, 2, 3 is 4", ""], "rewards": [1, 0, -1]},
    {"prompt": "7 * 8 is", "answer": "56", "responses": [" 5", " 56, that is it.", " 7, 8"], "rewards": [0, 1, 0]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_reward_model(tmp_path_factory.mktemp("inputs") / "scorer", ScoreHead(2, 8, REFERENCE))


def plain_scores(policy, params, texts):
    """ArmoRM's formula at the last token of each text, with the gate at the last of its prompt."""
    ids = [[policy.tokenizer.vocabulary.encode(x, add_special=False) for x in pair] for pair in texts]
    tokens = np.stack([np.pad(prompt + said, (0, 48 - len(prompt + said))) for prompt, said in ids])
    positions, rows = jnp.broadcast_to(jnp.arange(48), tokens.shape), np.arange(len(ids))
    states = policy.hidden(policy.cast(params), jnp.asarray(tokens), positions, causal_attention).states
    heads = states[rows, np.array([len(x + y) - 1 for x, y in ids])] @ params["score"]["weight"].T
    x = jax.lax.stop_gradient(states[rows, np.array([len(x) - 1 for x, _ in ids])])
    for n in range(4):
        x = (jax.nn.relu(x) if n else x) @ params["gate"]["layers"][n]["weight"].T + params["gate"]["layers"][n]["bias"]
    return (params["gate"]["scale"] * jax.nn.softmax(x / 10) * jax.lax.stop_gradient(heads)).sum(-1), heads


def plain_of(folder, texts):
    policy, params = tiny.load(folder)
    return jax.jit(lambda params: plain_scores(policy, params, texts))(params)


# The padding token is the end token, so the score is never taken there.
TEXTS = [("<s>What is 12 + 5? is 17</s>.", x) for x in ROWS[0]["responses"]]
TEXTS += [("<s>7 * 8 is is 56", x) for x in ROWS[1]["responses"]]


def encoded(tokenizer):
    examples = contexts.reference_shown(REFERENCE)(jrl.data.to_examples(ROWS), [])[0]
    return jrl.data.encode(tokenizer, examples, responses=True)


@pytest.mark.slow
def test_the_gradient_in_short_rows_on_a_mesh_is_that_of_the_plain_pass(folder):
    policy, params = tiny.load(folder, devices=4, fsdp=2, tensor=2)
    found, model = stored_rollout(encoded(policy.tokenizer)), replace(REWARD_MODEL, trained=True)
    targets = np.array([row["rewards"] for row in ROWS], "f4")
    batch = jrl.Batch(found.prompts, found.tokens, found.length, found.written, jrl.Score.of(targets))
    loss = losses.bradley_terry(losses.head_score(model)) + losses.attribute_regression(["reward"] * 2, model)
    learner = jrl.train.Learner(policy, microbatching=jrl.Microbatching(80), models={model.name: policy})
    gradient = jax.jit(lambda params: learner.gradient({}, batch, loss, {model.name: params}))(params)

    def plain(params):
        mixed, heads = plain_scores(single, params, TEXTS)
        b, won, lost = np.nonzero(targets[:, :, None] > targets[:, None])
        gaps = mixed[3 * b + won] - mixed[3 * b + lost]
        return jnp.square(heads - targets.reshape(-1, 1)).mean() - jax.nn.log_sigmoid(gaps).mean()

    single, params = tiny.load(folder)
    value, grads = jax.jit(jax.value_and_grad(plain))(params)
    assert gradient.loss == pytest.approx(float(value), rel=1e-5)
    for part in ("model", "score", "gate"):
        assert tiny.relative_distance(gradient.other_grads[model.name][part], grads[part]) < 1e-4


@pytest.mark.slow
def test_in_the_step_it_is_jitted_reads_the_state_and_agrees_with_its_twin(folder):
    policy, params = tiny.load(folder.with_name("scorer-base"))
    reward = rewards.reward_model(policy.tokenizer, folder)
    step = jrl.make_step(policy, jrl.recipes.grpo(), reward, optax.sgd(0.1), jrl.Sampling(8, 6, narrowings=0))
    state, prompts, collect = step.init(params, jax.random.key(1)), encoded(policy.tokenizer), jax.jit(step.collect)
    rollout, values = collect(state, prompts)
    examples, texts = jrl.data.to_examples(ROWS), jrl.rollout.completions(policy.tokenizer, rollout)
    twin = reward.of_text([rewards.Completion(x, text) for x, own in zip(examples, texts, strict=True) for text in own])
    is_text = ~(rollout.exists & (rollout.tokens < tiny.EOS)).any(axis=-1)  # Other special tokens are not decoded.
    assert {True, False} == set(rollout.finished[is_text].tolist())
    np.testing.assert_allclose(values["reward_model"][is_text], twin["reward"].reshape(2, 8)[is_text], atol=1e-5)

    held = state.models["reward_model"]
    doubled = held._replace(params=held.params | {"score": optax.tree.scale(2, held.params["score"])})
    found = collect(replace(state, models={"reward_model": doubled}), prompts)[1]
    np.testing.assert_allclose(found["reward_model"], 2 * values["reward_model"], atol=1e-5)
    with pytest.raises(UserError, match="sees the gold"):
        step.collect(state, replace(prompts, contexts={}))


def test_a_file_is_scored_as_by_the_plain_pass(folder, tmp_path):
    rows = [row | {"completion": text} for row in ROWS for text in row["responses"]]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"prompt": "1", "completion": "2"}])))
    found = [row["reward"] for row in score_file(f"reward_model('{folder}')", tmp_path / "rows.jsonl")]
    assert found.pop() is None, "it has no gold to be shown"
    np.testing.assert_allclose(found, plain_of(folder, TEXTS)[0], atol=1e-5)


def test_a_process_reward_is_pooled_over_the_steps_ends(folder):
    reward = rewards.reward_model(None, folder, weights=[1, -1], steps="product", separator=",")
    found = reward.of_text([rewards.Completion(jrl.data.to_examples(ROWS)[0], "1, 2, 3 is 4, ")])["reward"]
    steps = [(TEXTS[0][0], x) for x in ("1,", "1, 2,", "1, 2, 3 is 4, ")]
    heads = plain_of(folder, steps)[1]
    assert found[0] == pytest.approx(float(jax.nn.sigmoid(heads[:, 0] - heads[:, 1]).prod()), abs=1e-5)


def test_with_another_tokenizer_or_template_it_is_a_host_reward(folder, model, tmp_path):
    tiny.write_sentencepiece(tmp_path)
    other_template = jrl.data.chat.ChatTemplate(tiny.TEMPLATE.replace("'.'", "','"), {"bos_token": "<s>"})
    for tokenizer in (jrl.data.Tokenizer.load(tmp_path), replace(model[0].tokenizer, chat_template=other_template)):
        reward = rewards.reward_model(tokenizer, folder)
        assert (list(reward.on_host), reward.models) == (["reward_model"], ())
    tokenizer, examples = jrl.data.Tokenizer.load(tmp_path), jrl.data.to_examples(ROWS)
    rollout = stored_rollout(jrl.data.encode(tokenizer, examples[:1], responses=True))
    values = reward.all_values({}, rollout, tokenizer, examples)["reward_model"]
    texts = jrl.rollout.completions(tokenizer, rollout)[0]
    np.testing.assert_allclose(values[0], plain_of(folder, [(TEXTS[0][0], x) for x in texts])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, 1), (dict(worst=0), 2), (dict(worst=0, variance=0.5), 1.5), (dict(worst=0.6), 1.4)]
)
def test_an_ensemble_is_pessimistic_and_unscored_if_a_member_is(settings, expected):
    reward = rewards.ensemble(rewards.column("a"), rewards.column("b"), **settings)
    examples = jrl.data.to_examples([{"prompt": "1", "a": 3, "b": 1}, {"prompt": "1", "a": 3}])
    found = reward.of_text([rewards.Completion(x, "") for x in examples])["reward"]
    np.testing.assert_allclose(found, [expected, np.nan], rtol=1e-6)


def test_what_cannot_score_is_refused(folder, model, model_folder, tmp_path):
    policy, params = model
    completions = [rewards.Completion(jrl.data.to_examples(ROWS)[0], "1")]
    untrained = jrl.make_step(policy, jrl.recipes.grpo(), rewards.reward_model(policy.tokenizer), optax.sgd(0.1))
    two_heads = tiny.write_reward_model(tmp_path / "two", ScoreHead(2))
    for message, attempt in {
        "is a language model": lambda: rewards.reward_model(policy.tokenizer, model_folder),
        "has not learned to score": lambda: untrained.init(params, jax.random.key(0)),
        "needs its folder": lambda: untrained.reward.of_text(completions),
        "2 heads and no gate": lambda: rewards.reward_model(None, two_heads).of_text(completions),
        "2 heads, but 1 weights": lambda: rewards.reward_model(None, two_heads, weights=[1]).of_text(completions),
        "writes no text": lambda: jrl.make_step(tiny.load(folder)[0], jrl.recipes.sft(), None, optax.sgd(0.1)),
    }.items():
        with pytest.raises(UserError, match=message):
            attempt()
