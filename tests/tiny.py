"""A tiny random model in Hugging Face's format, and the plain computations that the fast ones are checked against."""

import json
import re
import string
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import PIL.Image
import safetensors.numpy
import sentencepiece
import tokenizers

import jaxrl_llm as jrl
from jaxrl_llm import kernels, losses
from jaxrl_llm.launch import builders
from jaxrl_llm.rewards.hosted import Progress
from jaxrl_llm.runtime.collectors import Draws, Request
from jaxrl_llm.types import Chunk

SPECIAL = ["<unk>", "<s>", "</s>", "<end>"]
VOCABULARY = [*SPECIAL, *"0123456789 +-*/?.,Whatis"]
BOS, EOS, END = 1, 2, 3
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ '.' if add_generation_prompt }}"
CONFIG = dict(
    model_type="llama",
    architectures=["LlamaForCausalLM"],
    vocab_size=32,  # Four more than the tokenizer has.
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    rms_norm_eps=1e-5,
    rope_theta=1000.0,
    tie_word_embeddings=True,
    eos_token_id=EOS,
)
_SMALL = dict(page=8, prefill=16, prefill_rows=3, readout=64)
SMALL_BLOCKS = replace(kernels.CPU, attention=16, **_SMALL)
TPU = replace(kernels.TPU, interpret=True, attention=128, **_SMALL)
GPU = replace(kernels.GPU, interpret=True, attention=64, fewest_slots=2, **_SMALL)


def write_model(folder, **changes):
    folder.mkdir(exist_ok=True)
    config = CONFIG | changes
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END], "top_k": 1}))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))

    width, inner, rng = config["hidden_size"], config["intermediate_size"], np.random.default_rng(0)
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        **{
            f"self_attn.{name}_proj": (size, width)
            for name, size in zip("qkvo", (width, keys, keys, width), strict=True)
        },
        **{f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")},
        "mlp.down_proj": (width, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    weights = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.18, shape).astype("f4") for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


CHATML = (
    "{{ 'Tools: ' + tools | tojson + '\n' if tools }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ '<think>\n' if enable_thinking }}{% endif %}"
)


def write_literate(folder, template=CHATML, special=(), added=()):
    """A one-layer model with a token for each printable character, so that any English text comes back as it was."""
    letters = [*SPECIAL, *string.printable]
    write_model(folder, vocab_size=len(letters) + len(special) + len(added), num_hidden_layers=1)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = {token: index for index, token in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    tokenizer.add_special_tokens([*SPECIAL, *special])
    tokenizer.add_tokens(list(added))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def spelled(tokenizer, ids):
    """The text of ids, with their special tokens."""
    return "".join(tokenizer.spelling(np.asarray(ids).tolist()))


def write_family(folder, **changes):
    """A random model of any family, through our own export."""
    policy = jrl.models.load_policy(write_model(folder / "description", **changes))
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.normal(x.ndim == 1 and "gemma" not in changes["model_type"], 0.18, x.shape),
        policy.abstract_params,
    )
    jrl.models.export(policy, params, folder / "model")
    return folder / "model"


def write_sentencepiece(folder):
    """A small `tokenizer.model`, trained with Llama's settings."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{example.prompt} It is {example.answer}." for example in jrl.envs.arithmetic(200)),
            model_writer=file,
            model_type="bpe",
            vocab_size=295,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )


def load(folder, dtype="float32", devices=1, **mesh):
    return jrl.models.load(folder, dtype, jrl.parallel.make_mesh(**mesh, devices=jax.devices()[:devices]))


def train_on_one_device(monkeypatch):
    """Gives the trainer of a run one device, however many the other places leave. That compiles faster."""
    device_shares = builders.device_shares
    monkeypatch.setattr(builders, "device_shares", lambda *given: (jax.devices()[:1], device_shares(*given)[1]))


def prompts(lengths, width=None, seed=0):
    """Random prompts, whose padding is random too, so that nothing can pass by relying on a pad token."""
    tokens = np.random.default_rng(seed).integers(0, len(VOCABULARY), (len(lengths), width or max(lengths)))
    return jrl.Prompts(jnp.asarray(tokens), jnp.asarray(lengths), jnp.arange(len(lengths)))


def random_batch(prompt_lengths=(5, 37, 1, 18), group_size=4, width=24, seed=0):
    """Uneven responses, with gaps in the mask, one response that is absent, and one group with no advantage."""
    rng, shape = np.random.default_rng(seed), (len(prompt_lengths), group_size, width)
    length = rng.integers(1, width + 1, shape[:2])
    length[0, :2] = width, 0
    mask = (np.arange(width) < length[..., None]) & (rng.random(shape) < 0.85)
    advantages = rng.normal(size=shape[:2]) * (np.arange(shape[0]) != 2)[:, None]
    batch = jrl.Batch(
        prompts(prompt_lengths, seed=seed),
        rng.integers(0, len(VOCABULARY), shape),
        length,
        mask,
        advantages=advantages[..., None] * mask,
        sampler_logprobs=rng.normal(-3.5, 0.3, shape),
        old_logprobs=rng.normal(-3.5, 0.3, shape),
        ref_logprobs=rng.normal(-3.5, 0.3, shape),
    )
    return jax.tree.map(jnp.asarray, batch)


def dense_chunk(policy, params, batch, temperature=1.0):
    """All logits of a batch or rollout, from one unshared, unpacked causal sequence for each response."""
    groups, size, width = batch.tokens.shape
    lengths = jnp.repeat(batch.prompts.length, size)[:, None]
    rows, index = jnp.arange(groups * size)[:, None], lengths + jnp.arange(width)
    sequences = jnp.pad(jnp.repeat(batch.prompts.tokens, size, axis=0), ((0, 0), (0, width)))
    targets = batch.tokens.reshape(-1, width)
    logits = policy(params, sequences.at[rows, index].set(targets), _images_in_rows(batch))
    return Chunk(None, logits[rows, index - 1] / temperature, targets)


def _images_in_rows(batch):
    """Each response's images after its prompt's, to be encoded again."""
    size, own = batch.tokens.shape[1], batch.extras.get("images")
    if batch.prompts.images is None:
        return None
    first = jax.tree.map(lambda x: jnp.repeat(x, size, axis=0), replace(batch.prompts.images, features=None))
    if own is None:
        return first
    own = replace(own, at=own.at + batch.prompts.length[:, None, None], features=None)
    own = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), own)
    order = jnp.argsort(jnp.hstack([jnp.arange(x.at.shape[1]) >= x.count[:, None] for x in (first, own)]), axis=1)
    rows = jnp.arange(len(order))[:, None]
    return jax.tree.map(lambda a, b: a + b if a.ndim == 1 else jnp.hstack([a, b])[rows, order], first, own)


def dense_logprobs(policy, params, batch, temperature=1.0):
    chunk = dense_chunk(policy, params, batch, temperature)
    return jnp.take_along_axis(jax.nn.log_softmax(chunk.logits), chunk.targets[..., None], -1).reshape(
        batch.tokens.shape
    )


def dense_gradient(policy, params, batch, loss, temperature=1.0):
    """The loss and its gradient by ordinary autodiff of the whole batch at once."""
    loss = losses.Loss.of(loss)

    def objective(params):
        chunk = dense_chunk(policy, params, batch, temperature)
        outputs = {name: readout(chunk).reshape(batch.mask.shape) for name, readout in loss.readouts.items()}
        outputs["logprobs"] = dense_logprobs(policy, params, batch, temperature)
        outputs = {name: jnp.where(batch.mask, value, 0) for name, value in outputs.items()}
        old = jax.lax.stop_gradient(outputs["logprobs"]) if batch.old_logprobs is None else batch.old_logprobs
        return loss(outputs, replace(batch, old_logprobs=old))[0]

    return jax.jit(jax.value_and_grad(objective))(params)


def relative_distance(found, expected):
    found, expected = jax.device_get((found, expected))
    return float(optax.tree.norm(optax.tree.sub(found, expected)) / optax.tree.norm(expected))


def digit_share(rollout):
    """A jitted reward that varies within a group, and that the tiny model can learn."""
    is_digit = (rollout.tokens >= VOCABULARY.index("0")) & (rollout.tokens <= VOCABULARY.index("9"))
    return (is_digit & rollout.exists).mean(axis=-1)


starts_odd = jrl.rewards.jitted(lambda rollout: rollout.tokens[..., 0] % 2, "starts_odd")
starts_rarely = jrl.rewards.jitted(lambda rollout: rollout.tokens[..., 0] % 7 == 0, "starts_rarely")
sample = jax.jit(jrl.rollout.sample, static_argnums=(0, 4))


def write_reward_model(folder, head=None, seed=0, **changes):
    """A one-layer classifier whose head and gate are random too, through our own export."""
    source = write_model(folder.with_name(f"{folder.name}-base"), **{"num_hidden_layers": 1} | changes)
    policy, params = jrl.models.load(source, scores=head or jrl.parts.ScoreHead())
    rng = np.random.default_rng(seed)
    heads = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape), policy.new_heads())
    jrl.models.export(policy, params | heads, folder)
    return folder


SIGHTS = ["<image>", "<fake_token_around_image>", "<global-img>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
_TOWER = dict(hidden_size=16, intermediate_size=24, patch_size=2)
SEEING = {
    "idefics3": (
        dict(scale_factor=2, vision_config=_TOWER | dict(num_hidden_layers=1, num_attention_heads=2, image_size=8)),
        dict(max_image_size={"longest_edge": 8}, size={"longest_edge": 16}),
        "<image>",
    ),
    "qwen2_5_vl": (
        dict(
            vision_config=_TOWER
            | dict(depth=2, num_heads=2, window_size=8, fullatt_block_indexes=[1], out_hidden_size=32)
        ),
        dict(min_pixels=16, max_pixels=320, patch_size=2),
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
}


def write_seeing(folder, kind="idefics3", seed=0, **changes):
    """A random model with a vision tower, through our own export. An image token stands for 4 x 4 pixels."""
    folder.mkdir(exist_ok=True)
    description, (config, processor, mark) = write_model(folder / "description"), SEEING[kind]
    tokenizer = tokenizers.Tokenizer.from_file(str(description / "tokenizer.json"))
    tokenizer.add_special_tokens(SIGHTS)
    tokenizer.save(str(description / "tokenizer.json"))
    text = (
        CONFIG | dict(vocab_size=40, tie_word_embeddings=False, max_position_embeddings=2048, pad_token_id=0) | changes
    )
    if kind == "qwen2_5_vl":
        text |= dict(model_type="qwen2_5_vl_text", rope_scaling=dict(type="mrope", mrope_section=[2, 1, 1]))
    ids = dict(image_token_id=tokenizer.token_to_id(re.search(r"<\|?image.*?>", mark)[0]))
    parts = f"{{% for x in m.content %}}{{{{ x.text if x.type == 'text' else '{mark}' }}}}{{% endfor %}}"
    (description / "config.json").write_text(json.dumps(config | ids | dict(model_type=kind, text_config=text)))
    (description / "preprocessor_config.json").write_text(json.dumps(processor))
    (description / "chat_template.jinja").write_text(
        TEMPLATE.replace("{{ m.content }}", "{{ '.' * (m.role == 'assistant') }}" + parts)
    )
    policy, rng = jrl.models.load_policy(description), np.random.default_rng(seed)

    def draw(path, x):
        return rng.normal(x.ndim == 1 and path[-1].key == "weight", 0.18, x.shape)

    jrl.models.export(policy, jax.tree.map_with_path(draw, policy.abstract_params), folder / "model")
    return folder / "model"


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng([seed, width]).integers(0, 256, (height, width, 3), np.uint8))


def collected(step, state, prompts, examples=()):
    """What the step's collector hands to its update. `prompts` gives the batch of each draw."""
    return step.runtime.collector()(Request.of(state, Draws(prompts, examples), Progress())).scored
