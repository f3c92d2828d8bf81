"""Reward models against transformers' `...ForSequenceClassification`, on the same text."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxrl_llm as jrl
from jaxrl_llm import readouts
from jaxrl_llm.models import folders
from jaxrl_llm.responses import stored_rollout
from tests import tiny
from tests.parity.test_small_models import SIZES, VARIANTS, save

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, ANSWERS = ["What is 12 + 5?", "7 * 8?"], ["It is 17.", "1", "What is 7 * 8? 56, 56, 56 - 0."]


def their_scores(model, folder, chat):
    """One text at a time, as the model cards do it; after a plain prompt with the end token, as TRL trains them."""
    tokenizer, found = transformers.PreTrainedTokenizerFast.from_pretrained(folder), []
    for question, answer in ((question, answer) for question in QUESTIONS for answer in ANSWERS):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        if chat:
            ids = tokenizer.apply_chat_template(messages, return_dict=False)
        else:
            ids = tokenizer(f"{question} {answer}{tokenizer.eos_token}")["input_ids"]
        with torch.no_grad():
            found.append(model(torch.tensor([ids])).logits[0].numpy())
    return np.reshape(found, (len(QUESTIONS), len(ANSWERS), -1))


def their_model(folder, **changes):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **changes
    )
    assert changes or not any(report.values()), report
    return model


def rows(chat):
    responses = [answer if chat else f" {answer}" for answer in ANSWERS]
    return [{"question" if chat else "prompt": x, "responses": responses, "rewards": [0, 0, 0]} for x in QUESTIONS]


def packed_scores(policy, params, chat):
    found = stored_rollout(jrl.data.encode(policy.tokenizer, rows(chat), responses=True))
    batch = jrl.Batch(found.prompts, found.tokens, found.length, found.written)
    scores = jax.jit(lambda params: jrl.train.Learner(policy).read(params, batch, {"s": readouts.scores})["s"])(params)
    return np.take_along_axis(scores, found.length[..., None, None] - 1, axis=2)[:, :, 0]


def host_scores(folder, chat, weights):
    examples = jrl.data.to_examples(rows(chat))
    completions = [jrl.rewards.Completion(x, text) for x in examples for text in x.columns["responses"]]
    return jrl.rewards.reward_model(None, folder, weights=weights).of_text(completions)["reward"].reshape(2, 3)


def classifier(variant, folder, model_folder, pad, labels=1):
    kind, settings = VARIANTS[variant]
    own = dict(num_hidden_layers=2, num_labels=labels, pad_token_id=pad, eos_token_id=tiny.EOS)
    config = transformers.AutoConfig.for_model(kind, **SIZES | own | settings)
    save(transformers.AutoModelForSequenceClassification.from_config(config), folder, model_folder)
    # After the stop token comes more text, as ChatML has a line break there.
    template = (
        "{{ bos_token }}{% for m in messages %}.{{ m.content }}</s>,{% endfor %}{{ '.' if add_generation_prompt }}"
    )
    settings = dict(
        bos_token="<s>", eos_token="</s>", chat_template=template, tokenizer_class="PreTrainedTokenizerFast"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("variant", "pad", "chat"),
    [
        *((variant, tiny.EOS, True) for variant in ("mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3")),
        *(("llama3", pad, False) for pad in (tiny.EOS, 0, None)),
        ("llama_tied", tiny.VOCABULARY.index(","), True),
    ],
)
def test_import_and_export(model_folder, tmp_path, variant, pad, chat):
    source = classifier(variant, tmp_path / "in", model_folder, pad, labels=2)
    expected = their_scores(their_model(source), source, chat)
    assert expected.std(axis=1).min() > 0.01
    policy, params = tiny.load(source, devices=4, fsdp=2, tensor=2)
    np.testing.assert_allclose(packed_scores(policy, params, chat), expected, atol=1e-4)
    np.testing.assert_allclose(host_scores(source, chat, [-1, 2]), expected @ [-1, 2], atol=1e-4)
    jrl.models.export(policy, params, tmp_path / "out")
    np.testing.assert_array_equal(their_scores(their_model(tmp_path / "out"), tmp_path / "out", chat), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_on_a_language_model_loads_merged_and_in_peft(model_folder, tmp_path, tied):
    source = tiny.write_family(tmp_path, model_type="llama", tie_word_embeddings=tied, pad_token_id=tiny.EOS)
    shutil.copy(classifier("qwen3", tmp_path / "other", model_folder, 0) / "tokenizer_config.json", source)
    policy, params = jrl.models.load(source, lora=jrl.models.LoRA(rank=2, alpha=3), scores=jrl.parts.ScoreHead())
    (trained, frozen), rng = policy.split(params), np.random.default_rng(0)
    params = policy.join(jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f4"), trained), frozen)
    ours = packed_scores(policy, params, chat=False)
    assert ours.std() > 0.01
    jrl.models.export(policy, params, tmp_path / "merged")
    np.testing.assert_allclose(their_scores(their_model(tmp_path / "merged"), source, False), ours, atol=1e-4)
    jrl.models.export_adapter(policy, params, tmp_path / "adapter", source)
    adapted = peft.PeftModel.from_pretrained(their_model(source, num_labels=1), tmp_path / "adapter")
    np.testing.assert_allclose(their_scores(adapted, source, False), ours, atol=1e-4)


@pytest.mark.repeated
def test_the_real_model_whose_padding_is_its_end_token(tmp_path):
    torch.manual_seed(0)
    model = their_model(SMOL, num_labels=1)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folders.fetch(SMOL, folders.DESCRIPTION)).save_pretrained(tmp_path)
    policy, params = tiny.load(tmp_path)
    assert policy.pad_id == policy.tokenizer.eos_id
    for chat in (True, False):
        expected, found = their_scores(model, tmp_path, chat), packed_scores(policy, params, chat)
        print(f"chat={chat}: largest gap {np.abs(found - expected).max():.1e}, deviation {expected.std():.2f}")
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert np.abs(packed_scores(replace(policy, pad_id=None), params, False) - expected).max() > 0.01
    np.testing.assert_allclose(host_scores(tmp_path, False, None), expected[..., 0], atol=1e-3)
