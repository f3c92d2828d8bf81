"""The main algorithms learn sums modulo 4, as one XLA program each. With the sign flipped they do not."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import learning
from benchmarks.asynchronous import final_accuracies
from jaxrl_llm import recipes
from jaxrl_llm.parts import Part


def with_sign(algorithm, sign):
    """Only the policy's side is flipped, so that a critic still learns."""
    if algorithm.advantage is None:
        return replace(algorithm, loss=algorithm.objective * Part(lambda batch: sign, separable=True))
    return replace(
        algorithm, advantage=Part.using(algorithm.advantage)(lambda batch: sign * algorithm.advantage(batch))
    )


@pytest.mark.cases(quick=["grpo"])
@pytest.mark.parametrize("name", learning.METHODS)
def test_it_learns_and_its_opposite_does_not(name):
    policy, algorithm = learning.make_policy(), getattr(recipes, name)()
    run = jax.jit(lambda sign: learning.accuracy_curve(policy, with_sign(algorithm, sign), jax.random.key(0), 70))
    curve, flipped = run(jnp.float32(1)), run(jnp.float32(-1))
    assert max(curve[0], flipped[-1]) < 0.3, "a guess among the digits gets 0.25"
    assert curve[-1] > 0.8


@pytest.mark.repeated
def test_with_correction_a_sampler_two_steps_behind_learns_as_well():
    policy, algorithm = learning.make_policy(), recipes.decoupled_ppo()
    fresh, stale = (np.mean(final_accuracies(policy, algorithm, staleness, range(5))) for staleness in (0, 2))
    assert stale > max(fresh - 0.05, 0.8)
