"""The benchmarks' model in llama.cpp's format."""

import json
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

from benchmarks.workloads import MODEL
from jaxrl_llm.models import folders


def write_gguf(path: Path) -> None:
    """With float32 weights."""
    folder = folders.fetch(MODEL, [*folders.DESCRIPTION, "model*.safetensors"])
    config, words, settings = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokens = sorted(words["model"]["vocab"], key=words["model"]["vocab"].get)
    controls = {token["content"] for token in words["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if x in controls else gguf.TokenType.NORMAL for x in tokens])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in words["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weight in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # Its RoPE turns neighbours, and ours a head's two halves.
            weight = weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
