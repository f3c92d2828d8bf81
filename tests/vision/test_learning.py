"""Which half of a noisy image is the brighter can be learned only by looking."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl


@pytest.mark.repeated
def test_it_learns_from_the_image_and_not_when_the_images_are_shuffled(seeing_folders):
    mesh, rng = jrl.parallel.make_mesh(devices=jax.devices()[:1]), np.random.default_rng(0)
    policy, params = jrl.models.load(seeing_folders["idefics3"], mesh=mesh, image_size=8)

    def row(half):
        pixels = rng.integers(0, 100, (8, 8, 3), np.uint8)
        pixels[:, 4 * half : 4 * half + 4] += 150
        return {"question": "What?", "image": pixels, "answer": str(half)}

    training, held_out = (jrl.data.encode(policy.tokenizer, map(row, rng.integers(0, 2, n))) for n in (960, 200))
    reward, sampling = (
        jrl.rewards.last_number(policy.tokenizer, require_finished=False),
        jrl.Sampling(8, 1, narrowings=0),
    )
    step = jrl.make_step(policy, jrl.recipes.grpo(), reward, optax.adam(3e-3), sampling)

    @jax.jit
    def accuracy(order):
        shown = replace(training, images=jax.tree.map(lambda x: x[order], training.images))
        batches = jax.tree.map(lambda x: x.reshape(-1, 16, *x.shape[1:]), shown)
        state, _ = jax.lax.scan(step, step.init(params, jax.random.key(0)), batches)
        answers = jrl.rollout.sample(policy, state.params, held_out, jax.random.key(1), jrl.Sampling(1, 1, 0.0))
        return reward.scores(reward.device_values(answers), answers)[0].value.mean()

    assert accuracy(jnp.arange(960)) > 0.95
    assert accuracy(jnp.asarray(rng.permutation(960))) < 0.65, "a guess gets 0.5"
