"""SmolLM2-135M-Instruct and Granite 4.0 350M, from the hub."""

import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import transformers

import jaxrl_llm as jrl
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch.trained import load_run
from tests import tiny

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "A café sells 1,250 buns \N{MINUS SIGN} and 7 pies.\n\n  How many 🥐 is that?"}]


@pytest.fixture(scope="module")
def real():
    return tiny.load(NAME)


def test_token_ids_and_text(real, shared_data):
    ours, theirs = real[0].tokenizer, transformers.PreTrainedTokenizerFast.from_pretrained(NAME)
    rebuilt = transformers.AutoTokenizer.from_pretrained(NAME)
    questions = [example.prompt for example in jrl.data.read_examples(shared_data / "gsm8k" / "test.jsonl")]
    longer = [{"role": "system", "content": "Be brief."}, *CHAT, {"role": "assistant", "content": "Some."}, *CHAT]
    for chat in (CHAT, longer, *([{"role": "user", "content": question}] for question in questions)):
        ids = ours.encode(chat)
        assert ids == theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        # AutoTokenizer replaces the pre-tokenizer of tokenizer.json with GPT-2's, which splits these cases otherwise.
        if not re.search(r"\s\s\d|[¼½¾]", chat[-1]["content"]):
            assert ids == rebuilt.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        text = theirs.decode(ids, skip_special_tokens=True)
        assert ours.decode(ids) == b"".join(ours.token_bytes[i] for i in ids).decode() == text
        assert ours.encode(chat[-1]["content"]) == theirs.encode(chat[-1]["content"])


def test_logits_and_cached_decoding(real, their_logits):
    policy, params = real
    prompt = policy.tokenizer.encode(CHAT)
    prompts = jrl.data.encode(policy.tokenizer, [{"prompt": CHAT}])
    rollout = tiny.sample(policy, params, prompts, jax.random.key(0), jrl.Sampling(2, 40, temperature=0.8))
    tokens = np.concatenate([[prompt, prompt], rollout.tokens[0]], axis=1)
    expected = their_logits(NAME, tokens)
    assert np.abs(jax.jit(policy)(params, tokens) - expected).max() < 1e-3
    logprobs = np.take_along_axis(
        jax.nn.log_softmax(expected[:, len(prompt) - 1 : -1] / 0.8), rollout.tokens[0, ..., None], -1
    )
    assert np.abs(logprobs[..., 0] - rollout.logprobs[0])[rollout.exists[0]].max() < 1e-3


@pytest.mark.repeated
@pytest.mark.parametrize("name", [NAME, "ibm-granite/granite-4.0-350m"])
def test_a_model_trained_on_gsm8k_exports_to_transformers(their_logits, shared_data, tmp_path, name):
    def run(*arguments):
        subprocess.run(
            [sys.executable, "-m", "jaxrl_llm", *arguments], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        )

    (tmp_path / "reward.py").write_text(
        "def letters(completions, **columns): return [len(text) for text in completions]"
    )
    config = dict(steps=2, prompts_per_step=2, group_size=4, max_new_tokens=12, eval_every=0, learning_rate=1e-5)
    config |= {"model.name": name, "speed.narrowings": 0}
    config |= {"data.path": shared_data / "gsm8k" / "train.jsonl", "reward": f"{tmp_path / 'reward.py'}:letters"}
    run("train", "grpo", f"--workdir={tmp_path / 'run'}", *(f"--config.{key}={value}" for key, value in config.items()))
    run("export", tmp_path / "run", tmp_path / "out")
    assert all(0 < record["logprob_gap/max"] < 1e-3 for record in RunDirectory(tmp_path / "run").metrics.read())

    policy, params = tiny.load(name)
    tokens = np.array([policy.tokenizer.encode(CHAT)])
    before = jax.jit(policy)(params, tokens)
    assert np.abs(before - their_logits(name, tokens)).max() < 1e-3
    trained = jax.jit(policy)(load_run(tmp_path / "run", mesh=policy.mesh)[1], tokens)
    assert np.abs(trained - their_logits(tmp_path / "out", tokens)).max() < 1e-3
    assert np.abs(trained - before).max() > 0.05
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False) == tokens[0].tolist()
    assert json.loads((tmp_path / "out" / "config.json").read_text())["torch_dtype"] == "float32"
