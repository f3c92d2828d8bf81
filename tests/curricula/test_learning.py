"""The two results of docs/curricula.md, on smaller tasks."""

import pytest

from benchmarks import curriculum, hints


@pytest.mark.repeated
def test_a_bandit_needs_at_most_half_the_tokens_of_uniform_sampling():
    uniform, bandit = (curriculum.tokens_needed(curriculum.CURRICULA[x], [0], idle=12)[0] for x in ("uniform", "sec"))
    assert 2 * bandit <= uniform < float("inf")


@pytest.mark.repeated
def test_hints_teach_a_code_for_which_plain_grpo_is_never_rewarded():
    policy = hints.make_model(layers=1)
    params = hints.taught_to_repeat(policy, 5, (0, 5), 300)
    (plain,), (hinted,) = (
        hints.outcomes(policy, params, hints.METHODS[x], [0], digits=5, steps=150) for x in ("grpo", "critique_grpo")
    )
    assert plain.rewarded_steps == 0 and plain.accuracy < 1e-4
    assert hinted.rewarded_steps > 0 and hinted.accuracy > 1e-2, hinted
