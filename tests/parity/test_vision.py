"""SmolVLM-256M-Instruct from the hub, and small random models of both families, against transformers."""

import json
import shutil

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers

import jaxrl_llm as jrl
from tests import tiny

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
KNOWN = len(tiny.VOCABULARY)
PROCESSORS = {"idefics3": transformers.Idefics3ImageProcessorPil, "qwen2_5_vl": transformers.Qwen2VLImageProcessorPil}
SIZES = [(20, 12), (9, 31), (8, 8), (5, 4), (33, 33), (200, 7)]


def chat(first="What is 1?", second=" is 2?"):
    parts = [{"type": "image"}, {"type": "text", "text": first}, {"type": "image"}, {"type": "text", "text": second}]
    return [{"role": "user", "content": parts}]


def theirs(source):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits.numpy()


def ours(policy, params, prompts):
    return np.asarray(jax.jit(policy)(params, prompts.tokens, prompts.images))[:, : int(prompts.length[0])]


def small_inputs(folder, kind, images, prompts):
    """Their pixels, with our tokens: the tiny tokenizer has no processor class."""
    inputs = dict(PROCESSORS[kind].from_pretrained(folder)([images], return_tensors="pt"))
    inputs["input_ids"] = torch.tensor(np.array(prompts.tokens[:, : int(prompts.length[0])]))
    if kind == "qwen2_5_vl":
        token = json.loads((folder / "config.json").read_text())["image_token_id"]
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == token).int()
    return inputs


@pytest.mark.repeated
def test_the_real_model_with_two_images_before_training_and_after_export(tmp_path):
    policy, params = jrl.models.load(NAME, mesh=jrl.parallel.make_mesh(devices=jax.devices()[:1]), image_size=512)
    images = [task(1)[0].columns["image"].open() for task in (jrl.envs.count_shapes, jrl.envs.read_chart)]
    images[1], asked = images[1].resize((300, 170)), chat("How many shapes?", " And which bar is highest?")
    prompts = jrl.data.encode(policy.tokenizer, [{"prompt": asked, "images": images}])

    def inputs(processor):
        return processor(
            text=processor.apply_chat_template(asked, add_generation_prompt=True), images=[images], return_tensors="pt"
        )

    given = inputs(transformers.AutoProcessor.from_pretrained(NAME, size={"longest_edge": 512}))
    assert given["input_ids"][0].tolist() == prompts.tokens[0, : int(prompts.length[0])].tolist()
    before = ours(policy, params, prompts)
    print("before:", gap := np.abs(before - logits(theirs(NAME), given)).max())
    assert gap < 2e-3

    reward = jrl.rewards.jitted(lambda rollout: np.array([[0.0, 1.0]]), "second")
    step = jrl.make_step(policy, jrl.recipes.grpo(), reward, optax.sgd(1e-3), jrl.Sampling(2, 4, narrowings=0))
    state, metrics = jax.jit(step)(step.init(params, jax.random.key(0)), prompts)
    assert 0 < metrics["logprob_gap/max"] < 1e-3
    jrl.models.export(policy, state.params, tmp_path / "out")
    after = ours(policy, state.params, prompts)
    given = inputs(transformers.AutoProcessor.from_pretrained(tmp_path / "out"))
    print("after:", gap := np.abs(after - logits(theirs(tmp_path / "out"), given)).max())
    assert gap < 2e-3
    assert np.abs(after - before).max() > 0.05


@pytest.mark.parametrize("size", [(640, 427), (301, 1203), (64, 64)])
def test_the_real_processor_splits_and_spells_images_alike(size):
    tokenizer, image = jrl.models.load_policy(NAME).tokenizer, tiny.noise(*size)
    processor, asked = transformers.AutoProcessor.from_pretrained(NAME), chat()
    text = processor.apply_chat_template(asked, add_generation_prompt=True)
    given = processor(text=text, images=[[image, tiny.noise(900, 100)]], return_tensors="np")
    prompts = jrl.data.encode(tokenizer, [{"prompt": asked, "images": [image, tiny.noise(900, 100)]}])
    assert given["input_ids"][0].tolist() == prompts.tokens[0, : int(prompts.length[0])].tolist()
    tiles = np.asarray(prompts.images.pixels[0]).reshape(-1, 8, 8, 64, 64, 3).transpose(0, 5, 1, 3, 2, 4)
    np.testing.assert_allclose(
        tiles.reshape(-1, 3, 512, 512) / np.float32(127.5) - 1, given["pixel_values"][0], atol=1e-6
    )


@pytest.mark.parametrize("kind", tiny.SEEING)
def test_small_models_on_images_of_many_shapes(kind, seeing_folders, tmp_path):
    source = seeing_folders[kind]
    (model := theirs(source)).save_pretrained(tmp_path / "theirs")
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(source / file, tmp_path / "theirs")
    PROCESSORS[kind].from_pretrained(source).save_pretrained(tmp_path / "theirs")
    policy, params = tiny.load(tmp_path / "theirs", devices=4, fsdp=2, tensor=2)
    for sizes in zip(SIZES[::2], SIZES[1::2], strict=True):
        images = [tiny.noise(*size) for size in sizes]
        prompts = jrl.data.encode(policy.tokenizer, [{"prompt": chat(), "images": images}])
        expected = logits(model, small_inputs(source, kind, images, prompts))
        np.testing.assert_allclose(ours(policy, params, prompts)[..., :KNOWN], expected[..., :KNOWN], atol=1e-4)


def test_qwens_own_flat_config_reads_alike(seeing_folders):
    config = json.loads((seeing_folders["qwen2_5_vl"] / "config.json").read_text())
    read, flat = jrl.models.DecoderConfig.from_hugging_face, config["text_config"] | config | {"text_config": None}
    assert read(flat, "") == read(config, "") == read(transformers.Qwen2_5_VLConfig(**flat).to_dict(), "")


@pytest.mark.parametrize("kind", tiny.SEEING)
def test_an_adapter_leaves_the_tower_alone_in_peft(kind, seeing_folders, tmp_path):
    source, rng, images = seeing_folders[kind], np.random.default_rng(0), [tiny.noise(20, 12), tiny.noise(9, 31)]
    policy, params = jrl.models.load(source, lora=jrl.models.LoRA(rank=2))
    trained, frozen = policy.split(params)
    params = policy.join(jax.tree.map(lambda x: x + rng.normal(0, 0.02, x.shape), trained), frozen)
    jrl.models.export_adapter(policy, params, tmp_path / "adapter", source)
    prompts = jrl.data.encode(policy.tokenizer, [{"prompt": chat(), "images": images}])
    inputs, found = small_inputs(source, kind, images, prompts), ours(policy, params, prompts)[..., :KNOWN]
    assert np.abs(found - logits(theirs(source), inputs)[..., :KNOWN]).max() > 0.1
    adapted = peft.PeftModel.from_pretrained(theirs(source), tmp_path / "adapter")
    assert sum("lora_" in name for name in adapted.state_dict()) == len(jax.tree.leaves(trained))
    np.testing.assert_allclose(found, logits(adapted, inputs)[..., :KNOWN], atol=1e-4)
