"""The shape annotations of the sampler, the kernels and the update are true. `test_properties.py` has the parts'."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import Array
from jaxtyping import Float

import jaxrl_llm as jrl
from tests.watching import watching


def test_an_untrue_annotation_is_found():
    def transposed(x: Float[Array, "B G"]) -> Float[Array, "B G"]:
        return x.T

    with watching(transposed) as seen:
        transposed(jnp.ones((2, 2)))
        assert not seen.untrue
        transposed(jnp.ones((2, 3)))
    assert [x.rpartition(": ")[2] for x in seen.untrue] == ["return is float32[3, 2], not Float[B G]"]


@pytest.mark.cases(quick=["gpu-grpo"], slow=["xla-ppo"])
@pytest.mark.parametrize(("kernels", "recipe"), [("xla", "ppo"), ("gpu", "grpo")])
def test_in_a_whole_step(model_folder, kernels, recipe):
    mesh = jrl.parallel.make_mesh(devices=jax.devices()[:2])
    policy = jrl.models.load_policy(model_folder, mesh=mesh, value_head=True, kernels=kernels)
    reward, sampling = jrl.rewards.last_number(policy.tokenizer), jrl.Sampling(5, 7, top_k=4, narrowings=0)
    step = jrl.make_step(policy, getattr(jrl.recipes, recipe)(), reward, optax.sgd(1.0), sampling)
    prompts = jrl.data.encode(policy.tokenizer, jrl.envs.arithmetic(3))
    jax.clear_caches()  # Or else the jitted functions within would not be traced again.
    with watching() as seen:
        jax.eval_shape(step, step.abstract_state(), prompts)
    assert len(seen.checked) > 60
    assert not seen.untrue, "\n".join(sorted(seen.untrue))
