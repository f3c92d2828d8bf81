"""GRPO for Llama 3.3 70B on a v5p-256 slice (128 chips)."""

from ml_collections import ConfigDict

from . import grpo

FAMILY = grpo.FAMILY
PAPER = grpo.PAPER


def get_config() -> ConfigDict:
    config = grpo.get_config()
    config.model.name = "meta-llama/Llama-3.3-70B-Instruct"
    config.prompts_per_step = 128
    config.group_size = 8
    config.data.max_prompt_tokens = 1024
    config.max_new_tokens = 4096
    config.algorithm.importance_cap = 2.0
    config.mesh.topology = "v5p-256"
    return config
