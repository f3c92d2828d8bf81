"""GRPO written out: sample, score, compare within each group, and take a gradient step.

    python examples/grpo_from_scratch.py

It trains SmolLM2-135M-Instruct on arithmetic with public functions alone. Read it to see what `jrl.make_step` does, or
copy it to start a loop of your own. `make_step` adds what real sizes need: it packs responses into microbatches, and
never holds all the logits.

Shapes: B prompts, G responses to each, P tokens in a prompt and T in a response.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxrl_llm as jrl


def response_logprobs(policy: jrl.models.Policy, params: jrl.Params, rollout: jrl.Rollout) -> Array:
    """The log-probability of each sampled token under `params`, as [B,G,T]."""

    def of_response(prompt: Array, prompt_length: Array, response: Array) -> Array:
        # Prompts are padded on the right, so the response starts where the padding does.
        padded = jnp.concatenate([prompt, jnp.zeros_like(response)])
        tokens = jax.lax.dynamic_update_slice(padded, response, (prompt_length,))
        logits = policy(params, tokens[None])[0]
        # The logits at one position predict the token at the next.
        logits = jax.lax.dynamic_slice_in_dim(logits, prompt_length - 1, len(response))
        return -optax.softmax_cross_entropy_with_integer_labels(logits, response)

    of_group = jax.vmap(of_response, in_axes=(None, None, 0))
    return jax.vmap(of_group)(rollout.prompts.tokens, rollout.prompts.length, rollout.tokens)


def train(model: str, steps: int, prompts_per_step: int, max_new_tokens: int) -> jrl.Params:
    policy, params = jrl.models.load(model)
    dataset = jrl.data.Dataset(policy.tokenizer, jrl.envs.arithmetic(steps * prompts_per_step))
    reward = jrl.rewards.last_number(policy.tokenizer)
    sampling = jrl.Sampling(group_size=8, max_new_tokens=max_new_tokens, narrowings=0)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))

    @jax.jit
    def sample_and_score(params: jrl.Params, prompts: jrl.Prompts, key: Array) -> tuple[jrl.Rollout, Array]:
        """G responses to each prompt, and a reward of 1 for each whose last number is the right answer."""
        rollout = jrl.rollout.sample(policy, params, prompts, key, sampling)
        return rollout, jnp.asarray(reward.device_values(rollout)["last_number"])

    def loss(params: jrl.Params, rollout: jrl.Rollout, advantages: Array) -> Array:
        """Makes the tokens of better responses likelier, and those of worse ones less likely."""
        logprobs = response_logprobs(policy, params, rollout)
        return jrl.functional.policy_gradient(
            logprobs,
            old_logprobs=rollout.logprobs,
            advantages=advantages,
            mask=rollout.written,
            reduce=jrl.functional.sequence_mean,
        )

    @jax.jit(donate_argnums=(0, 1))
    def update(
        params: jrl.Params, opt_state: optax.OptState, rollout: jrl.Rollout, rewards: Array
    ) -> tuple[jrl.Params, optax.OptState]:
        # GRPO needs no critic: a response is measured against the others to the same prompt.
        advantages = jrl.functional.group_normalised(rewards)
        gradient = jax.grad(loss)(params, rollout, advantages)
        changes, opt_state = optimizer.update(gradient, opt_state, params)
        return optax.apply_updates(params, changes), opt_state

    opt_state = optimizer.init(params)
    for step in range(steps):
        # Every step has new prompts, so its mean reward is an accuracy on questions that were not trained on.
        prompts = dataset.batch(dataset.indices(step, prompts_per_step))
        rollout, rewards = sample_and_score(params, prompts, jax.random.key(step))
        params, opt_state = update(params, opt_state, rollout, rewards)
        first_response = jrl.rollout.completions(policy.tokenizer, rollout)[0][0]
        print(f"step {step + 1}: reward {jnp.nanmean(rewards):.2f}, for example {first_response!r}", flush=True)
    return params


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="GRPO written out.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompts-per-step", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=20)
    train(**vars(parser.parse_args()))
