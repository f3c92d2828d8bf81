"""The peer: TRL with vLLM where both are installed, and otherwise transformers' `generate` with a PyTorch update.

Both multiply in bfloat16 over float32 weights and optimiser state, as jaxrl_llm does.
"""

import copy
import sys
import time
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.accelerator.workload import LEARNING_RATE, WORKLOADS, Workload, report, report_speed

MICROBATCH_TOKENS = 6144


def random_model(workload: Workload) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model(**workload.model, pad_token_id=0)
        return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


def clock() -> float:
    """Seconds, once the device has finished."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes() -> int | None:
    import torch

    return torch.cuda.max_memory_reserved() if torch.cuda.is_available() else None


def run_transformers(workload: Workload) -> None:
    import torch

    model, count, size = random_model(workload), workload.generate_prompts, workload.group_size
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    prompts = torch.tensor(workload.prompt_ids()[:count].repeat(size, axis=0), device=model.device)
    forced, width = workload.lengths()[:count].ravel(), workload.prompt_tokens

    def sample(lengths: np.ndarray) -> Any:
        """A batch goes on until its longest response ends, so that is the only length to force."""
        sampler = copy.deepcopy(model).to(torch.bfloat16)
        settings = dict(do_sample=True, top_k=0, eos_token_id=None, max_new_tokens=int(lengths.max()))
        return sampler.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)

    def update(sequences: Any, lengths: np.ndarray) -> None:
        """In microbatches of like lengths, so that little is padding. Padding on the right needs no mask."""
        rewards = sequences[:, width].float().view(-1, size)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        waiting = np.argsort(-lengths).tolist()
        while waiting:
            longest = int(lengths[waiting[0]])
            taken = max(MICROBATCH_TOKENS // (width + longest), 1)
            rows, waiting = waiting[:taken], waiting[taken:]
            tokens, own = sequences[rows, : width + longest], torch.tensor(lengths[rows, None], device=model.device)
            with torch.autocast(model.device.type, torch.bfloat16):
                logits = model(tokens[:, :-1], logits_to_keep=longest, use_cache=False).logits
                losses = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), tokens[:, width:].flatten(), reduction="none"
                )
            weights = advantages[rows] * (torch.arange(longest, device=model.device) < own) / own
            (torch.sum(weights * losses.view(len(rows), -1)) / len(lengths)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for lengths in (np.minimum(forced, 8), forced):  # A short step first, to load the kernels.
        start = clock()
        sequences = sample(lengths)
        sampled = clock()
        update(sequences, lengths)
        sample_s, update_s = sampled - start, clock() - sampled
    report("peer", "transformers' generate and PyTorch", f"on the first {count} of the {workload.prompts} prompts")
    report_speed("peer", int(forced.sum()), sample_s, update_s, peak_bytes())


def main(workload: Workload) -> None:
    if find_spec("trl") and find_spec("vllm"):
        from benchmarks.accelerator.trl_with_vllm import run

        run(workload)
    elif find_spec("torch") and find_spec("transformers"):
        run_transformers(workload)
    else:
        report("peer", "skipped", "install trl and vllm, or torch and transformers")


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]])
