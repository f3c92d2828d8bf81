"""The sampler alone: beside llama.cpp, with speculative decoding, and in 8 bits.

    python -m benchmarks.sampler [llama_cpp] [drafts] [int8]

`llama_cpp` needs the package gguf, and llama.cpp's `llama-batched-bench` on the PATH.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import tempfile
import timeit
from pathlib import Path

import jax
import numpy as np

import jaxrl_llm as jrl
from benchmarks import workloads
from jaxrl_llm.extras import SAMPLER_PASSES
from jaxrl_llm.rewards.batches import to_batch
from jaxrl_llm.train import Learner

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = workloads.examples(workloads.WORKLOADS["sampling_only"])[:4]
KEY = jax.random.key(0)
sample = jax.jit(jrl.rollout.sample, static_argnums=(0, 4))


def llama_cpp() -> None:
    """32 responses of 128 tokens to one shared prompt of 64, with float32 weights. Only ours also draws tokens."""
    from benchmarks.gguf_model import write_gguf

    responses, prompt_tokens, new_tokens = 32, 64, 128
    policy, params = jrl.models.load(workloads.MODEL, "float32")
    policy = dataclasses.replace(policy, tokenizer=dataclasses.replace(policy.tokenizer, stop_ids=()))
    prompts = jrl.Prompts(np.arange(100, 100 + prompt_tokens)[None], np.array([prompt_tokens]), np.array([0]))  # type: ignore[arg-type]
    sampling = jrl.Sampling(responses, new_tokens)
    times = timeit.repeat(
        lambda: jax.block_until_ready(sample(policy, params, prompts, KEY, sampling)), number=1, repeat=2
    )
    print(f"Ours: {times[1]:.1f} s.")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model := Path(folder, "model.gguf"))
        command = f"llama-batched-bench --offline --threads {os.cpu_count()} --ctx-size 8192 --output-format jsonl -pps"
        command += f" -npp {prompt_tokens} -ntg {new_tokens} -npl {responses}"
        for cache, fused in (("f32", "off"), ("f16", "off"), ("f16", "on")):
            options = ["--model", str(model), "-ctk", cache, "-ctv", cache, "--flash-attn", fused]
            done = subprocess.run([*command.split(), *options], capture_output=True, text=True, check=True)
            (line,) = (line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{"))
            print(f"llama.cpp with its cache in {cache} and flash attention {fused}: {json.loads(line)['t']:.1f} s.")


def drafts() -> None:
    """Four GSM8K questions, with 8 responses each of up to 256 tokens, and 3 guesses in every pass."""
    policy, params = jrl.models.load(LARGER_MODEL)
    prompts = jrl.data.encode(policy.tokenizer, QUESTIONS)
    for temperature in (1.0, 0.6):
        rollout = sample(policy, params, prompts, KEY, jrl.Sampling(8, 256, temperature, slots=16, draft_tokens=3))
        tokens, passes = rollout.length.sum(), rollout.extras[SAMPLER_PASSES].sum()
        print(f"At temperature {temperature}: {tokens / passes:.2f} tokens a pass, over {tokens} tokens.")


def int8() -> None:
    """The gap in log-probability to the float32 trainer, on four GSM8K questions with 4 responses of 64 tokens."""
    policy, params = jrl.models.load(workloads.MODEL, "float32")
    rollout = sample(policy, params, jrl.data.encode(policy.tokenizer, QUESTIONS), KEY, jrl.Sampling(4, 64, int8=True))
    batch = to_batch(None, rollout, {"reward": np.zeros(rollout.length.shape)}, 64)
    gap = np.abs(jax.jit(Learner(policy).read)(params, batch)["logprobs"] - rollout.logprobs)[np.asarray(batch.mask)]
    print(f"The int8 sampler's log-probabilities are off by {gap.mean():.3f} on average, and at most {gap.max():.2f}.")


def main() -> None:
    parts = {part.__name__: part for part in (llama_cpp, drafts, int8)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
