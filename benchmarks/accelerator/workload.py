"""What both sides run. This module imports neither JAX nor PyTorch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    model: dict[str, Any]
    """A `config.json`."""
    prompts: int
    group_size: int
    prompt_tokens: int
    max_new_tokens: int
    generate_prompts: int
    """How many of the prompts transformers' `generate` gets. Its cache has every response at the longest length."""

    def prompt_ids(self) -> np.ndarray:
        """`[prompts, prompt_tokens]`, without the id 0, which the peers keep for padding."""
        return np.random.default_rng(0).integers(1, self.model["vocab_size"], (self.prompts, self.prompt_tokens))

    def lengths(self) -> np.ndarray:
        """`[prompts, group_size]`: log-normal round a quarter of the limit, and alike within a group.

        Random weights seldom stop by themselves, so both sides force these lengths.
        """
        rng = np.random.default_rng(1)
        spread = rng.normal(0, 0.6, (self.prompts, 1)) + rng.normal(0, 0.5, (self.prompts, self.group_size))
        return np.clip(self.max_new_tokens / 4 * np.exp(spread), 1, self.max_new_tokens).astype(np.int32)


def _qwen3(vocabulary: int, width: int, layers: int, heads: int, head_width: int) -> dict[str, Any]:
    return dict(
        model_type="qwen3",
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        head_dim=head_width,
        tie_word_embeddings=True,
    )


WORKLOADS = {
    "qwen3_1_7b": Workload(_qwen3(151936, 2048, 28, 16, 128), 64, 8, 512, 2048, generate_prompts=16),
    "tiny": Workload(_qwen3(64, 32, 1, 2, 16), 4, 4, 16, 32, generate_prompts=2),
}


def report(part: str, name: str, value: str) -> None:
    """Prints a row of the results."""
    print(f"{part:<8}{name:<56}{value}", flush=True)


def report_speed(part: str, tokens: int, sample_s: float, update_s: float, peak_bytes: int | None) -> None:
    """The figures that both sides have, for a step that sampled so many `tokens`."""
    for name, seconds in (("sampling", sample_s), ("update", update_s), ("whole step", sample_s + update_s)):
        report(part, name, f"{tokens / seconds:,.0f} tokens/s ({tokens:,} in {seconds:.2f} s)")
    report(part, "peak memory", f"{peak_bytes / 2**30:.1f} GiB" if peak_bytes else "not reported by this device")
