"""TRL's `GRPOTrainer`, with vLLM on the same GPU. vLLM sleeps during the update, so each has most of the memory."""

import copy
import os
import tempfile
from typing import Any
from unittest import mock

import tokenizers
import vllm
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.accelerator.peer import MICROBATCH_TOKENS, clock, peak_bytes, random_model
from benchmarks.accelerator.workload import LEARNING_RATE, Workload, report, report_speed

_generate = vllm.LLM.generate


class Stopwatch(TrainerCallback):
    """Times the latest step. TRL samples inside the step, and then scores through `score`."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = clock()

    def score(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.sampled, self.tokens = clock(), sum(map(len, completion_ids))
        return [float(ids[0]) for ids in completion_ids]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ended = clock()


def run(workload: Workload) -> None:
    forced, stopwatch = workload.lengths().ravel().tolist(), Stopwatch()

    def generate(engine: Any, prompts: Any, sampling_params: Any, **options: Any) -> Any:
        """TRL has no setting for a length of each response's own."""
        each = [copy.copy(sampling_params) for _ in forced]
        for settings, length in zip(each, forced, strict=True):
            settings.max_tokens, settings.ignore_eos = length, True
        return _generate(engine, prompts, sampling_params=each, **options)

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(workload.model["vocab_size"])}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="0")
    tokenizer.split_special_tokens = True  # Or the "0" within a number would be one.
    rows = [{"prompt": " ".join(map(str, ids))} for ids in workload.prompt_ids()]
    longest = workload.prompt_tokens + workload.max_new_tokens
    microbatch = min(max(MICROBATCH_TOKENS // longest, 1), workload.group_size)
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(vllm.LLM, "generate", generate):
        random_model(workload).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        config = GRPOConfig(
            output_dir=folder,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_enable_sleep_mode=True,
            vllm_gpu_memory_utilization=0.6,
            vllm_max_model_length=longest,
            bf16=True,
            gradient_checkpointing=False,
            max_steps=2,
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=len(forced) // microbatch,
            num_generations=workload.group_size,
            max_completion_length=workload.max_new_tokens,
            learning_rate=LEARNING_RATE,
            shuffle_dataset=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(rows)
        GRPOTrainer(folder, stopwatch.score, config, data, processing_class=tokenizer, callbacks=[stopwatch]).train()
    assert stopwatch.tokens == sum(forced), "The lengths were not forced."
    report("peer", "TRL with vLLM", f"vLLM {vllm.__version__}")
    sample_s, update_s = stopwatch.sampled - stopwatch.started, stopwatch.ended - stopwatch.sampled
    report_speed("peer", stopwatch.tokens, sample_s, update_s, peak_bytes())
