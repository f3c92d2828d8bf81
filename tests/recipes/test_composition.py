"""Parts combine from Python and from a config, and what makes no sense is refused."""

import inspect
import itertools

import chex
import numpy as np
import optax
import pytest

from jaxrl_llm import Algorithm, UserError, advantages, hooks, losses, parts, recipes, responses, selections, transforms
from jaxrl_llm.data import preparations, variations
from jaxrl_llm.launch import expressions, resume
from jaxrl_llm.launch.algorithms import make_algorithm
from jaxrl_llm.launch.config import load_config
from tests import arrays

CHOICES = dict(
    advantage=["leave_one_out", "pass_at_k(2)", "whitened(discounted_return(0.9))", "hardness_weighted(batch_scaled)"],
    ratio=["token_ratio", "sequence_token_ratio", "segment_ratio", "bounded_ratio"],
    surrogate=["dual_clip", "clipped_weight", "soft_gate", "reinforce"],
    weight=["high_entropy", "clip_cov", "divergent_positions", "all_of(hidden_reward, truncated_importance)"],
    regulariser=["entropy_bonus", "kl(0.1, k2)", "targeted_entropy + drift(0.1)", "0.5 * likelihood().over(best)"],
    reduce=["token_mean", "sequence_mean", "sequence_sum", "limit_mean"],
)


def from_config(name="grpo", **arguments):
    return make_algorithm(load_config(name, {f"algorithm.{key}": value for key, value in arguments.items()}))


def result(algorithm):
    found = arrays.runner(algorithm)(arrays.inputs_for(algorithm))
    return found["loss"], found["grads"]


@pytest.mark.slow
def test_each_choice_in_each_slot_combines_and_changes_the_gradient():
    base = {slot: choices[0] for slot, choices in CHOICES.items()}
    rng = np.random.default_rng(0)
    mixed = [{slot: str(rng.choice(choices)) for slot, choices in CHOICES.items()} for _ in range(6)]
    single = [base | {slot: choice} for slot, choices in CHOICES.items() for choice in choices[1:]]
    found = [result(from_config(**slots)) for slots in (*single, *mixed)]
    chex.assert_tree_all_finite(found)
    flat = [np.append(grads["logprobs"], loss) for loss, grads in found]
    assert not any(np.array_equal(*pair) for pair in itertools.combinations(flat[: len(single)], 2))


def test_a_config_gives_what_python_does():
    written = recipes.gdpo(
        {"score": -2},
        kl_coef=0.1,
        surrogate=losses.dual_clip(0.1, cap=2),
        regulariser=losses.entropy_bonus(optax.linear_schedule(0.5, 0, 10))
        - 2 * losses.likelihood().over(selections.worst),
        transforms=[transforms.signed(), transforms.overlong_penalty(0.5)],
    )
    overrides = {
        "kl_coef": "0.1",
        "algorithm.weights.score": "-2",
        "algorithm.surrogate": "dual_clip(0.1, cap=2)",
        "algorithm.regulariser": "entropy_bonus(linear_schedule(0.5, 0, 10)) - 2 * likelihood().over(worst)",
        "algorithm.transforms": "[signed, overlong_penalty(0.5)]",
    }
    chex.assert_trees_all_equal(result(make_algorithm(load_config("gdpo", overrides))), result(written))


def test_a_part_of_ones_own_comes_by_file_or_as_a_value_and_a_resume_can_compare_it(tmp_path):
    (tmp_path / "mine.py").write_text("def doubled(batch): return 2 * batch.reward.value")
    assert from_config(advantage=f"{tmp_path / 'mine.py'}:doubled").advantage.__name__ == "doubled"
    configs = [load_config("grpo", {"algorithm.surrogate": losses.dual_clip(low)}) for low in (0.1, 0.1, 0.2)]
    first, same, other = map(resume.settings, configs)
    assert first == same != other
    chex.assert_trees_all_equal(result(make_algorithm(configs[0])), result(from_config(surrogate="dual_clip(0.1)")))


def test_additions_join_a_recipes_own_parts_and_other_changes_replace_them():
    plain, bonus = result(recipes.ppo()), result(recipes.ppo(regulariser=losses.entropy_bonus(1.0)))
    np.testing.assert_allclose(bonus[1]["value"], plain[1]["value"], rtol=1e-6)
    assert bonus[0] < plain[0] - 0.5
    assert len(recipes.dapo(transforms=transforms.signed()).transforms) == 2
    assert recipes.ppo(kl_coef=0).other_models == {}
    swapped = recipes.gspo(ratio=losses.token_ratio, surrogate=losses.clip())
    chex.assert_trees_all_equal(result(swapped), result(recipes.grpo()))


def test_no_two_parts_share_a_name():
    modules = advantages, hooks, losses, parts, preparations, responses, selections, transforms, variations
    names = [name for module in modules for name in module.__all__]
    assert len(names) == len(set(names))
    assert set(names) < expressions.NAMES.keys()


def test_a_typical_method_is_under_30_lines():
    sizes = [len(inspect.getsourcelines(getattr(recipes, name))[0]) for name in recipes.__all__]
    assert np.quantile(sizes, 0.9) < 30


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("ppo", dict(ratio="sequence_ratio"), "treats a response as one action"),
        ("gmpo", dict(advantage="discounted_return"), "treats a response as one action"),
        ("grpo", dict(advantage="gae"), "critic would never learn"),
        ("grpo", dict(regulariser="clipped_value"), "Use the advantage `gae`"),
        ("ppo", dict(advantage="gae(critic=CRITIC)"), "Two different readouts are named 'value'"),
        ("grpo", dict(advantage="greedy_baseline"), r"sampled\(greedy=True\)"),
        ("grpo", dict(advantage="none"), "Give it an `advantage`"),
        ("grpo", dict(advantage="rank_normalised"), "matching_lines"),
        ("dapo", dict(advantage="pass_at_k"), "shaping would do nothing"),
        ("dpo", dict(advantage="leave_one_out"), "never reads one"),
        ("dpo", dict(refill="dynamic_sampling"), "Only sampling can refill"),
        ("dpo", dict(ratio="sequence_ratio"), "`ratio` would be ignored"),
        ("sft", dict(transforms="kl_reward(0.1)"), "Put the penalty in the loss"),
        ("sft", dict(transforms="overlong_penalty"), "token limit"),
        ("grpo", dict(regulariser="likelihood().over(from_data)"), r"Add `demonstration\(\)`"),
        ("grpo", dict(responses="stored", importance_cap=2), "correct for the sampler"),
        ("grpo", dict(responses="sampled + sampled"), "in the group twice"),
        ("grpo", dict(kl_in="reward"), "Set kl_coef above 0"),
        ("grpo", dict(models="Model('critic')"), "No part of this algorithm uses"),
        ("grpo", dict(hooks="signed"), "meant as the transform"),
        ("grpo", dict(transforms="noise_corrected"), "undoes the correction for noise"),
        ("dr_grpo", dict(transforms="noise_corrected(forward=true)"), "`raw_reward`"),
        ("hypervolume", dict(advantage="group_normalised"), "does nothing"),
        ("grpo", dict(advantage="state_grouped"), "Set its `environment`"),
        ("grpo", dict(max_turns=3), "would be ignored"),
        ("rl_plus", dict(environment="Tools([calculator, notes])"), "only the policy's own samples"),
        ("relift", dict(minibatches=2), "would not be shared out"),
    ],
)
def test_nonsense_is_refused_with_the_reason(name, arguments, reason):
    with pytest.raises(UserError, match=reason):
        from_config(name, **arguments)


def test_mistakes_in_python_are_named_too():
    with pytest.raises(UserError, match=r"Write `leave_one_out\(\)`"):
        recipes.grpo(advantage=advantages.leave_one_out)
    with pytest.raises(UserError, match="Did you mean 'surrogate'"):
        recipes.grpo(surogate=losses.reinforce)
    undeclared = Algorithm(lambda batch: 1.0 * batch.mask, losses.policy_gradient(losses.sequence_ratio))
    with pytest.raises(UserError, match="treats a response as one action"):
        result(undeclared)
