"""The configs of the runs in `fixtures/format_1_runs`, which commit 76adbda trained for two steps."""

import optax

from jaxrl_llm import advantages, curricula, losses, parts, responses, selections, transforms

SHARED = {
    "model.name": "tiny-model",
    "data.path": "rows.jsonl",
    "reward": "last_number + length",
    "speed.narrowings": 0,
    **dict(prompts_per_step=2, group_size=4, max_new_tokens=8, learning_rate=0.01, eval_every=0, keep_checkpoints=1),
}


def objects():
    bonus = 0.5 * losses.entropy_bonus(optax.linear_schedule(0.02, 0.01, 4))
    return {
        "algorithm.advantage": advantages.whitened(advantages.leave_one_out()),
        "algorithm.surrogate": losses.clip(0.2, 0.28),
        "algorithm.reduce": losses.token_mean,
        "algorithm.regulariser": bonus + losses.likelihood().over(selections.best),
        "algorithm.transforms": [transforms.signed()],
        "algorithm.refill": responses.Refill(selections.best, 2),
        "algorithm.curriculum": curricula.prioritised(),
        "kl_coef": parts.adaptive_kl(),
    }


# In the synchronous run some groups wait in the strategy's memory when the checkpoint is written.
PARTIAL = {"algorithm.strategy": "partial_rollouts(6)", "prompts_per_step": 4, "group_size": 2, "max_new_tokens": 16}
CONFIGS = {
    "objects": objects(),
    "staleness": PARTIAL | {"staleness": 1, "algorithm.importance_cap": 2},
    "stages": {"stages": [{"steps": 1}, {"recipe": "rloo", "kl_coef": 0.1}]},
    "memory": PARTIAL,
}
