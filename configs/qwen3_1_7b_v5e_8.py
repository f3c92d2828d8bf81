"""GRPO for Qwen3-1.7B on one v5e-8 host, such as Kaggle's."""

from ml_collections import ConfigDict

from . import grpo

FAMILY = grpo.FAMILY
PAPER = grpo.PAPER


def get_config() -> ConfigDict:
    config = grpo.get_config()
    config.model.name = "Qwen/Qwen3-1.7B"
    config.prompts_per_step = 16
    config.group_size = 8
    config.data.max_prompt_tokens = 1024
    config.max_new_tokens = 4096
    config.algorithm.importance_cap = 2.0
    config.mesh.topology = "v5e-8"
    config.eval_prompts = 32
    return config
