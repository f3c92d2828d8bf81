"""GRPO for the mixture of experts Qwen3-30B-A3B on a v5p-64 slice (32 chips)."""

from ml_collections import ConfigDict

from . import grpo

FAMILY = grpo.FAMILY
PAPER = grpo.PAPER


def get_config() -> ConfigDict:
    config = grpo.get_config()
    config.model.name = "Qwen/Qwen3-30B-A3B"
    config.prompts_per_step = 64
    config.group_size = 8
    config.data.max_prompt_tokens = 1024
    config.max_new_tokens = 4096
    config.algorithm.importance_cap = 2.0
    config.mesh.topology = "v5p-64"
    config.mesh.expert = 4
    return config
