"""Functions from a `Batch` of rewards to advantages. In their formulas R is a reward and A an advantage.

`jaxrl_llm.functional` has the common ones as functions of plain arrays.
"""

from jaxrl_llm.advantages.adjustments import (
    hardness_weighted,
    whitened,
    with_entropy_bonus,
    with_process_kl,
    without_outliers,
)
from jaxrl_llm.advantages.correctness import by_correctness, pass_at_k
from jaxrl_llm.advantages.group import (
    across_prompts,
    batch_scaled,
    best_of_group,
    centre,
    component_normalised,
    conditional,
    greedy_baseline,
    group_centred,
    group_normalised,
    is_flat,
    leave_one_out,
    length_weighted,
    standardise,
)
from jaxrl_llm.advantages.objectives import lagrangian, of_component, pareto
from jaxrl_llm.advantages.process import with_implicit_rewards, with_progress
from jaxrl_llm.advantages.temporal import discounted_return, gae, rank_normalised, raw_reward, token_rewards
from jaxrl_llm.advantages.turns import merged_turns, state_grouped, turn_gae, turn_normalised

__all__ = [
    "across_prompts",
    "batch_scaled",
    "best_of_group",
    "by_correctness",
    "centre",
    "component_normalised",
    "conditional",
    "discounted_return",
    "gae",
    "greedy_baseline",
    "group_centred",
    "group_normalised",
    "hardness_weighted",
    "is_flat",
    "lagrangian",
    "leave_one_out",
    "length_weighted",
    "merged_turns",
    "of_component",
    "pareto",
    "pass_at_k",
    "rank_normalised",
    "raw_reward",
    "standardise",
    "state_grouped",
    "token_rewards",
    "turn_gae",
    "turn_normalised",
    "whitened",
    "with_entropy_bonus",
    "with_implicit_rewards",
    "with_process_kl",
    "with_progress",
    "without_outliers",
]
