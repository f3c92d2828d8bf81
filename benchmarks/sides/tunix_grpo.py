"""Tunix's `GRPOLearner` with its own sampler. `--option` takes the fields of `Settings`."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np
import optax
from transformers import AutoTokenizer
from tunix import ClusterConfig, GRPOConfig, GRPOLearner, RLEngine, RLTrainingConfig, Role, RolloutConfig

from benchmarks.sides import tunix_model
from benchmarks.sides.protocol import arguments, report
from benchmarks.workloads import LEARNING_RATE, MODEL, Workload, examples, reward


@dataclasses.dataclass(frozen=True)
class Settings:
    decoder: str = "qwen2"
    remat: str = "NONE"
    # Tokens in a packed microbatch. With None, a microbatch is `train_prompts` whole groups, padded.
    packed_tokens: int | None = None
    train_prompts: int = 1
    # Prompts sampled together; None is the whole step.
    rollout_prompts: int | None = None
    # Positions whose logits are held at once; 0 is all of them.
    logprob_chunk: int = 0


SETTINGS = {
    # Packing computes logits for prompts too, and attention over the whole pack, so it loses where rows are even.
    "dense": Settings(logprob_chunk=64),
    # A padded microbatch holds at least one group, which here exceeds 24 GB even with rematerialisation.
    "long_prompt": Settings(packed_tokens=544),
    "sampling_only": Settings(packed_tokens=544),
    "natural": Settings(packed_tokens=544),
}


class TimedLearner(GRPOLearner):
    """Reports each step. Tunix's hooks see only microbatches, so two of its methods are wrapped."""

    def __init__(self, engine: RLEngine, workload: Workload) -> None:
        super().__init__(engine, GRPOConfig(num_generations=workload.group_size, beta=0.0), self.score)
        self.workload = workload
        self.rewards: list[float] = []

    def score(self, prompts: list[str], completions: list[str], answer: list[str], **_: Any) -> list[float]:
        rewards = [reward(self.workload, text, str(gold)) for text, gold in zip(completions, answer, strict=True)]
        self.rewards += rewards
        self.sample = completions[0]
        return rewards

    def _generate_and_compute_advantage(self, *args: Any, **kwargs: Any) -> Any:
        batch = super()._generate_and_compute_advantage(*args, **kwargs)
        # Tunix drops the end-of-sequence token, which it has sampled all the same.
        lengths = np.asarray(batch.completion_mask).sum(axis=1)
        self.tokens += int(np.minimum(lengths + 1, self.workload.max_new_tokens).sum())
        self.sampled = time.perf_counter()
        return batch

    def _run_global_step(self, *args: Any, **kwargs: Any) -> None:
        self.tokens = 0
        self.rewards.clear()
        before = self._sampler_weights()
        started, cpu_started = time.perf_counter(), time.process_time()
        super()._run_global_step(*args, **kwargs)
        jax.block_until_ready(self.rl_engine.actor_trainer.model.final_norm.w[...])
        report(
            seconds=time.perf_counter() - started,
            cpu_s=time.process_time() - cpu_started,
            tokens=self.tokens,
            rollout_s=self.sampled - started,
            reward=float(np.mean(self.rewards)),
            sample=self.sample,
            updates=self.rl_engine.actor_trainer.train_steps,
            weight_change=float(np.abs(self._sampler_weights() - before).max()),
        )

    def _sampler_weights(self) -> np.ndarray:
        """One matrix as the sampler sees it, to show that updates reach it."""
        return np.array(self.rl_engine.rollout.model().layers[0].attn.k_proj.w[...], np.float32)


def main() -> None:
    args = arguments()
    workload = args.workload
    settings = dataclasses.replace(SETTINGS[workload.name], **args.options)
    if settings.packed_tokens and settings.decoder == "llama":
        raise ValueError("Tunix's Llama would attend across packed sequences. Set packed_tokens=null.")
    jax.config.update("jax_compilation_cache_dir", str(args.cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    # Tunix masks by token id, and SmolLM2's own pad token also closes each chat turn.
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    rows = examples(workload)
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False) for row in rows]
    answers = [row["answer"] for row in rows]
    prompt_length = max(len(tokenizer.encode(prompt)) for prompt in prompts)
    size = workload.prompts_per_step
    batches = [
        {"prompts": np.array(prompts[start : start + size]), "answer": np.array(answers[start : start + size])}
        for start in range(0, args.steps * size, size)
    ]

    mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    cluster = ClusterConfig(
        role_to_mesh={Role.ACTOR: mesh, Role.REFERENCE: mesh, Role.ROLLOUT: mesh},
        training_config=RLTrainingConfig(
            actor_optimizer=optax.adamw(LEARNING_RATE, weight_decay=0.0),
            max_steps=args.steps,
            eval_every_n_steps=args.steps + 1,
            mini_batch_size=size,
            train_micro_batch_size=None if settings.packed_tokens else settings.train_prompts,
            max_seq_tokens_per_device=settings.packed_tokens,
            rollout_micro_batch_size=settings.rollout_prompts or size,
            compute_logps_chunk_size=settings.logprob_chunk,
        ),
        rollout_config=RolloutConfig(
            max_prompt_length=prompt_length,
            max_tokens_to_generate=workload.max_new_tokens,
            kv_cache_size=prompt_length + workload.max_new_tokens,
            temperature=1.0,
            top_p=1.0,  # None would mean greedy.
            top_k=None,
        ),
    )
    engine = RLEngine(
        actor=tunix_model.load(settings.decoder, args.dtype, settings.remat, mesh),
        tokenizer=tokenizer,
        cluster_config=cluster,
    )
    learner = TimedLearner(engine, workload)
    if learner.should_sync_weights:
        raise RuntimeError("The sampler has its own copy of the weights, and copying them would go untimed.")
    with mesh:
        learner.train(batches)


if __name__ == "__main__":
    main()
