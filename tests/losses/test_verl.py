"""Values and gradients that verl computed, in float64, on one small batch."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import Batch, Score, advantages, losses, masked, recipes
from jaxrl_llm.extras import GREEDY_REWARD

AGGREGATIONS = {"TOKMEAN": losses.token_mean, "SEQMEAN": losses.sequence_mean, "SEQSUM": losses.sequence_sum}
ADVANTAGES = {
    "grpo": advantages.group_normalised,
    "dr_grpo": lambda: recipes.dr_grpo().advantage,
    "rloo": lambda: recipes.rloo().advantage,
    "opo": lambda: recipes.opo().advantage,
    "pass_at_k_best_of_group": advantages.best_of_group,
    "reinforce_plus_plus": lambda gamma: recipes.reinforce_plus_plus(gamma).advantage,
    "reinforce_plus_plus_baseline": lambda: recipes.reinforce_plus_plus_baseline().advantage,
    "remax": lambda: recipes.remax().advantage,
    "gae_whitened": lambda gamma, lam, values: recipes.ppo(gamma, lam).advantage,
}
LOSSES = {
    "clip": lambda e_lo, e_hi, aggregation: recipes.grpo(clip_low=e_lo, clip_high=e_hi, reduce=aggregation).loss,
    "dual_clip": lambda e_lo, e_hi, c, aggregation: losses.policy_gradient(
        surrogate=losses.dual_clip(e_lo, e_hi, c), reduce=aggregation
    ),
    "gspo": lambda e_lo, e_hi: recipes.gspo(clip_low=e_lo, clip_high=e_hi).loss,
    "sapo": lambda tau_pos, tau_neg: recipes.sapo(tau_pos, tau_neg).loss,
    "cispo": lambda lo, hi: losses.policy_gradient(surrogate=losses.clipped_weight(lo, hi)),
    "gmpo": lambda e: recipes.gmpo(e).loss,
    "kl_k1": lambda aggregation: losses.kl(1.0, losses.k1, aggregation),
    "kl_k2": lambda aggregation: losses.kl(1.0, losses.k2, aggregation),
    "kl_k3": lambda aggregation: losses.kl(1.0, losses.k3, aggregation),
    "clipped_value": lambda clip, factor, aggregation: 2 * factor * losses.clipped_value(clip, reduce=aggregation),
}


@pytest.fixture(scope="module")
def verl(shared_data):
    return json.loads((shared_data / "verl_outputs.json").read_text())


def cases(verl, kind, name):
    inputs = {name: jnp.asarray(value) for name, value in verl["inputs"].items()}
    found = [case for case in verl[kind] if case["name"] == name]
    assert found
    for case in found:
        mask = inputs[case["mask"]] > 0
        batch = Batch(
            prompts=None,
            tokens=None,
            length=None,
            mask=mask,
            reward=Score.of(inputs["rewards"]),
            advantages=inputs["advantages"][..., None] * mask,
            returns=inputs["returns"],
            old_logprobs=inputs["old_logprobs"],
            ref_logprobs=inputs["ref_logprobs"],
            old={"value": inputs["old_values"]},
            extras={GREEDY_REWARD: Score.of(inputs["greedy_rewards"][:, None])},
        )
        yield case, batch, {"logprobs": inputs["logprobs"], "value": inputs["values"]}


def test_every_case_is_covered(verl):
    assert {case["name"] for case in verl["advantages"]} == ADVANTAGES.keys()
    assert {case["name"] for case in verl["losses"]} == LOSSES.keys()


@pytest.mark.parametrize("name", ADVANTAGES)
def test_advantages(verl, name):
    for case, batch, _ in cases(verl, "advantages", name):
        advantage = ADVANTAGES[name](**case["params"])
        np.testing.assert_allclose(masked.per_token(advantage(batch), batch.mask), case["advantages"], 0, atol=1e-5)
        if "returns" in case:
            (targets,) = advantage.transforms
            np.testing.assert_allclose(targets(replace(batch, returns=None)).returns, case["returns"], 0, atol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_losses(verl, name):
    for case, batch, outputs in cases(verl, "losses", name):
        loss = LOSSES[name](**{key: AGGREGATIONS.get(value, value) for key, value in case["params"].items()})
        (value, _), grads = jax.value_and_grad(loss, has_aux=True)(outputs, batch)
        np.testing.assert_allclose(value, case["loss"], 0, atol=1e-6)
        np.testing.assert_allclose(grads[case["wrt"].replace("values", "value")], case["gradient"], 0, atol=1e-6)
