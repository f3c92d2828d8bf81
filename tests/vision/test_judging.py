"""Reward models and judges see the prompt's images."""

import base64

import jax
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import chat, judges, rewards
from jaxrl_llm.data.attachments import MARK
from jaxrl_llm.rewards import Completion
from tests import chats, tiny

ROWS = jrl.data.to_examples({"question": "What?", "image": tiny.noise(12, 8, seed)} for seed in range(2))


@pytest.mark.slow
def test_a_reward_model_scores_alike_in_the_step_and_on_text(seeing_folders, tmp_path):
    (policy, params), rng = tiny.load(seeing_folders["qwen2_5_vl"]), np.random.default_rng(0)
    scorer, weights = jrl.models.load(tiny.write_seeing(tmp_path, "qwen2_5_vl", seed=1), scores=jrl.parts.ScoreHead())
    weights |= jax.tree.map(lambda x: rng.normal(size=x.shape), scorer.new_heads())
    jrl.models.export(scorer, weights, tmp_path / "scorer")
    reward = rewards.reward_model(policy.tokenizer, tmp_path / "scorer")
    on_text = reward.of_text([Completion(x, "12") for x in ROWS])["reward"]
    assert abs(on_text[0] - on_text[1]) > 0.01

    step = jrl.make_step(policy, jrl.recipes.grpo(), reward, optax.sgd(0.1))
    prompts = jrl.data.encode(
        policy.tokenizer, [{"prompt": x.prompt, "completion": "12"} for x in ROWS], responses=True
    )
    prompts = jrl.Prompts(
        **vars(prompts) | {"images": policy.encode_images(params, prompts.images)}
    )  # Of another tower.
    weights = step.weights(step.init(params, jax.random.key(0)))
    found = jax.jit(lambda x: step.generation.device_values(weights, jrl.responses.stored()(None, x)))(prompts)
    np.testing.assert_allclose(found["reward_model"][:, 0], on_text, atol=1e-4)


def test_a_local_judge_sees_the_image_and_one_that_cannot_says_so(seeing_folders, model_folder, caplog):
    asked = [x.prompt for x in ROWS]
    first, second = chat.Local(seeing_folders["idefics3"], batch_size=2).logprobs(asked, ["1", "2"])
    policy, params = tiny.load(seeing_folders["idefics3"])
    prompts = jrl.data.encode(policy.tokenizer, ROWS)
    logits = jax.jit(policy)(params, prompts.tokens, prompts.images)[:, int(prompts.length[0]) - 1]
    np.testing.assert_allclose([first, second], jax.nn.log_softmax(logits)[:, 5:7], atol=1e-4)
    assert abs(first[0] - second[0]) > 1e-3
    assert None not in chat.Local(model_folder).logprobs(asked[:1], ["1", "2"])
    assert "sees only text" in caplog.text


def test_an_endpoint_gets_the_image_where_the_prompt_has_it():
    with chats.serving(lambda request: chats.completion("<verdict>Yes</verdict>")) as server:
        for images in (True, False):
            judge = judges.Judge(chat.Endpoint(server.url, "judge", images=images))
            assert judge.verdicts([(ROWS[0].prompt, f"A forged {MARK}.")]) == [1]
    (before, image, after), blind = (request.text for request in server.requests)
    assert (before["text"], after["text"][:6], MARK in after["text"]) == ("<prompt>\n", "What?\n", False)
    assert jrl.data.Image.of(base64.b64decode(image["image_url"]["url"].split(",")[1])) == ROWS[0].columns["image"]
    assert blind.startswith("<prompt>\n[image 12x8")
