"""TRL's `GRPOTrainer`. `--option` takes `attention` or any field of `GRPOConfig`.

bfloat16 is TRL's mixed precision: autocast over float32 weights and optimiser state.
"""

import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import constants as hub_constants
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.sides.protocol import arguments, report
from benchmarks.workloads import LEARNING_RATE, MODEL, Workload, examples, reward

SETTINGS: dict[str, Any] = {
    "attention": "sdpa",
    "gradient_checkpointing": False,
    # The default pads prompts and responses to multiples of 128, which only helps GPU kernels.
    "pad_to_multiple_of": None,
}
COMMON: dict[str, Any] = dict(
    use_cpu=True,
    temperature=1.0,
    top_p=1.0,
    top_k=0,
    beta=0.0,
    learning_rate=LEARNING_RATE,
    lr_scheduler_type="constant",
    optim="adamw_torch_fused",
    max_grad_norm=0.0,
    shuffle_dataset=False,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
MICROBATCH_ROWS = {"dense": 8, "long_prompt": 2, "sampling_only": 4, "natural": 4}


class Stopwatch(TrainerCallback):
    """Reports each optimiser step. TRL samples inside the step, and scores through `score`."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started, self.cpu_started = time.perf_counter(), time.process_time()

    def score(
        self, completions: list[list[dict[str, str]]], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float]:
        texts = [messages[0]["content"] for messages in completions]
        rewards = [reward(self.workload, text, gold) for text, gold in zip(texts, answer, strict=True)]
        self.rollout: dict[str, Any] = {
            "tokens": sum(map(len, completion_ids)),
            "rollout_s": time.perf_counter() - self.started,
            "reward": sum(rewards) / len(rewards),
            "sample": texts[0],
        }
        return rewards

    def on_step_end(self, *_: Any, **__: Any) -> None:
        report(seconds=time.perf_counter() - self.started, cpu_s=time.process_time() - self.cpu_started, **self.rollout)


def main() -> None:
    args = arguments()
    workload = args.workload
    hub_constants.HF_HUB_DISABLE_TELEMETRY = True
    settings = {**SETTINGS, "per_device_train_batch_size": MICROBATCH_ROWS[workload.name], **args.options}
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation=settings.pop("attention")
    )
    microbatches, left_over = divmod(workload.responses_per_step, settings["per_device_train_batch_size"])
    if left_over:
        raise ValueError(f"per_device_train_batch_size must divide the {workload.responses_per_step} rows of a step.")
    stopwatch = Stopwatch(workload)
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output_dir=output,
            bf16=args.dtype == "bfloat16",
            max_steps=args.steps,
            gradient_accumulation_steps=microbatches,
            num_generations=workload.group_size,
            max_completion_length=workload.max_new_tokens,
            **COMMON,
            **settings,
        )
        GRPOTrainer(
            model=model,
            processing_class=AutoTokenizer.from_pretrained(MODEL),
            reward_funcs=stopwatch.score,
            args=config,
            train_dataset=Dataset.from_list(examples(workload)),
            callbacks=[stopwatch],
        ).train()


if __name__ == "__main__":
    main()
