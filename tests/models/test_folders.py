import json
import shutil

import chex
import huggingface_hub
import jax
import jax.numpy as jnp
import pytest
import tokenizers

import jaxrl_llm as jrl
from jaxrl_llm.models import DecoderConfig, export
from tests import tiny


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_in_several_files_loads_into_shards(model, tmp_path, dtype):
    export(*model, tmp_path / "out", dtype, shard_bytes=10_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    _, params = tiny.load(tmp_path / "out", devices=4, fsdp=2, tensor=2)
    chex.assert_trees_all_equal(
        jax.device_get(params), jax.tree.map(lambda x: x.astype(dtype).astype(jnp.float32), model[1])
    )
    assert params["model"]["embed_tokens"]["weight"].addressable_shards[0].data.shape == (16, 16)


def test_export_asks_for_one_file_of_weights_at_a_time(model, tmp_path):
    asked = []

    def read(like):
        asked.append(sum(4 * x.size for x in jax.tree.leaves(like)))
        return jax.tree.map(lambda x: jnp.ones(x.shape), like)

    export(model[0], read, tmp_path / "out", shard_bytes=10_000)
    assert max(asked) <= 10_000
    assert sum(asked) == sum(x.nbytes for x in jax.tree.leaves(model[1]))


def test_a_special_token_without_an_embedding_is_allowed_but_not_in_a_prompt(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<extra{n}>" for n in range(5)])
    tokenizer.save(str(folder / "tokenizer.json"))
    found = tiny.load(folder)[0].tokenizer
    assert (found.vocab_size, len(found.token_bytes), found.encode("<extra3>")) == (32, 32, [tiny.BOS, 31])
    with pytest.raises(jrl.UserError, match="special token 32"):
        found.encode("<extra4>")


def test_export_overwrites_nothing(model, folder):
    with pytest.raises(jrl.UserError, match="already exists"):
        export(*model, folder)


def test_both_config_schemas_give_the_same_model():
    shared = {key: value for key, value in tiny.CONFIG.items() if key != "rope_theta"}
    old, new, default = (
        DecoderConfig.from_hugging_face(shared | keys, "")
        for keys in ({"rope_theta": 250000}, {"rope_parameters": {"rope_type": "default", "rope_theta": 250000}}, {})
    )
    assert old == new != default


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="gpt2"), "unsupported type 'gpt2'"),
        (dict(rope_scaling={"type": "dynamic", "factor": 2}), "RoPE type 'dynamic'"),
        (dict(rope_scaling={"type": "longrope"}), "lack 'short_factor'"),
        (dict(model_type="phi3", rope_scaling={"type": "yarn"}), "old name 'yarn'"),
        (dict(model_type="granitemoehybrid", layer_types=["mamba", "attention"]), "Mamba"),
        (dict(model_type="granitemoehybrid", layer_types=["attention"] * 2), "num_local_experts"),
        (dict(model_type="mistral3", text_config={"model_type": "mistral9"}), "unsupported type 'mistral9'"),
        (dict(hidden_act="relu"), "activation 'relu'"),
        (dict(quantization_config={"bits": 4}), "quantised"),
        (dict(tie_word_embeddings=False), "lacks weight lm_head.weight"),
        (dict(num_hidden_layers=1), "unexpected weight model.layers.1"),
        (dict(intermediate_size=64), r"down_proj.*\(32, 48\).*\(32, 64\)"),
        (dict(vocab_size=16), "28 ids"),
        (dict(model_type="gemma3_text", use_bidirectional_attention=True), "both directions"),
        (dict(model_type="qwen3", layer_types=["linear_attention"] * 2), "layer_types"),
        (dict(rope_parameters={"partial_rotary_factor": 0.5}), "only a part"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | changes))
    with pytest.raises(jrl.UserError, match=message):
        tiny.load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_a_missing_or_cut_file_is_named(folder, name, damage):
    damage(folder / name)
    with pytest.raises(jrl.UserError, match=name):
        tiny.load(folder)


def test_a_revision_is_pinned_and_a_subfolders_files_are_not_needed(model_folder, monkeypatch):
    asked = []

    def download(repository, revision, allow_patterns, ignore_patterns):
        files = ["tokenizer.model", "original/tokenizer.model"]
        kept = huggingface_hub.utils.filter_repo_objects(
            files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        )
        asked.append((repository, revision, list(kept)))
        return model_folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    jrl.models.load_policy("owner/model@refs/pr/1")
    assert asked == [("owner/model", "refs/pr/1", ["tokenizer.model"])]
