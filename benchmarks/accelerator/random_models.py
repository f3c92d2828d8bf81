"""Models whose weights are drawn on the device."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_llm as jrl
from jaxrl_llm.models import DecoderConfig, Policy
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.plan.shapes import stand_in_tokenizer
from jaxrl_llm.types import Params


def random_policy(config: dict[str, Any], dtype: str = "auto", kernels: str = "auto") -> Policy:
    """On the first device, as the peers are. It has no stop token."""
    network, mesh = Decoder(DecoderConfig.from_hugging_face(config, "random")), jax.local_devices()[:1]
    tokenizer = replace(stand_in_tokenizer(config["vocab_size"]), stop_ids=())
    return Policy.create(network, tokenizer, dtype, jrl.parallel.make_mesh(devices=mesh), kernels)


def random_params(policy: Policy) -> Params:
    """Norms of 1, and matrices that keep the scale of their inputs."""
    shapes, tree = jax.tree.flatten(policy.abstract_params)
    keys = jax.random.split(jax.random.key(0), len(shapes))
    drawn = [
        jax.random.normal(key, x.shape) / x.shape[-1] ** 0.5 if x.ndim > 1 else jnp.ones(x.shape)
        for key, x in zip(keys, shapes, strict=True)
    ]
    return jax.tree.unflatten(tree, jax.device_put(drawn, [x.sharding for x in shapes]))


def prompts_of(tokens: np.ndarray, lengths: np.ndarray | int) -> jrl.Prompts:
    count = len(tokens)
    return jrl.Prompts(jnp.asarray(tokens), jnp.full(count, lengths, jnp.int32), jnp.arange(count))


def first_token(rollout: jrl.Rollout) -> jax.Array:
    """A reward that differs within each group, so that the update can skip no response."""
    return rollout.tokens[..., 0].astype(jnp.float32)
