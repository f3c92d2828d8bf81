"""From a scored batch to the one that the loss sees: an algorithm's transforms, readouts and advantage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm import readouts
from jaxrl_llm.core.algorithm import Algorithm
from jaxrl_llm.core.gradient import Learner, Named
from jaxrl_llm.core.keys import named_key, numbered_key
from jaxrl_llm.core.state import TrainState, other_weights
from jaxrl_llm.errors import require
from jaxrl_llm.extras import IMAGES, ROUTES
from jaxrl_llm.losses.base import LossFunction, Outputs
from jaxrl_llm.models import Policy
from jaxrl_llm.parts import REFERENCE, Probe
from jaxrl_llm.types import Batch, Images, Metrics, Params, Readout

Memory = dict[str, Any]


@dataclass(frozen=True)
class ModelProbe:
    """The `Probe` that transforms and rewards get: a learner's models, with these weights."""

    learner: Learner
    params: Params
    others: Named

    @property
    def token_bytes(self) -> list[bytes]:
        return self.learner.policy.tokenizer.token_bytes

    def read(self, batch: Batch, readouts: Mapping[str, Readout]) -> Outputs:
        return self.learner.read(self.params, batch, readouts, others=self.others)

    def logits(self, hidden: Array) -> Array:
        policy = self.learner.policy
        head = policy.head(self.params)[0].astype(policy.dtype), None
        return policy.logits(head, hidden, self.learner.temperature)

    def gradient(self, batch: Batch, loss: LossFunction) -> Params:
        return self.learner.gradient(self.params, batch, loss, self.others).grads


def prepare(learner: Learner, algorithm: Algorithm, state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
    """Runs the algorithm's pipeline on a batch. Of the state, only the transforms' memory changes."""
    key = named_key(numbered_key(state.key, state.step), "parts")
    batch = replace(jax.tree.map(jnp.asarray, batch), step=state.step, key=key)
    batch = _with_all_features(learner.policy, state.params, batch)
    models = ModelProbe(learner, state.params, other_weights(learner, state))
    batch, memory = run_pipeline(algorithm, batch, state.memory, models)
    return replace(state, memory=memory), batch


def with_features(policy: Policy, params: Params, images: Images | None) -> Images | None:
    """Images with what a frozen vision tower makes of them. That serves the sampler, each update and each copy."""
    return images if policy.tower and policy.tower.trained else policy.encode_images(params, images)


def _with_all_features(policy: Policy, params: Params, batch: Batch) -> Batch:
    if batch.episode.images:
        batch = replace(batch, extras=batch.extras | {IMAGES: with_features(policy, params, batch.episode.images)})
    return replace(batch, prompts=replace(batch.prompts, images=with_features(policy, params, batch.prompts.images)))


def run_pipeline(algorithm: Algorithm, batch: Batch, memory: Memory, models: Probe) -> tuple[Batch, Memory]:
    """Applies the transforms and the advantage in order, and returns the batch and the transforms' new memory. The
    models are read once, as late as possible, so that responses which a transform drops cost nothing.
    """
    given, memory, is_read = batch, dict(memory), False
    for index, transform in enumerate(algorithm.pipeline):
        if not is_read and (transform.reads or transform.uses_reference):
            batch, is_read = _read(algorithm, batch, models), True
        batch = replace(batch, key=jax.random.fold_in(given.need("key"), index))
        probe = [models] * transform.uses_model
        if transform.init:
            batch, memory[transform.name] = transform(batch, memory[transform.name], *probe)
        else:
            batch = transform(batch, *probe)
        require(isinstance(batch, Batch), f"The transform {transform.function} must return a Batch.")
    batch = batch if is_read else _read(algorithm, batch, models)
    if given.old_logprobs is None and algorithm.update_epochs * algorithm.minibatches == 1:
        batch = replace(batch, old_logprobs=None)  # The update's own pass then makes every ratio exactly 1.
    return replace(batch, key=jax.random.fold_in(given.need("key"), len(algorithm.pipeline))), memory


def observe(algorithm: Algorithm, metrics: Metrics, memory: Memory) -> Memory:
    """The transforms' memory after they have seen a step's metrics. A memory that would no longer be finite stays as it
    was.
    """
    memory = dict(memory)
    for transform in algorithm.pipeline:
        if transform.observe:
            state = transform.observe(metrics, memory[transform.name])
            is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()
            memory[transform.name] = optax.tree.where(is_finite, state, memory[transform.name])
    return memory


def wanted(algorithm: Algorithm) -> dict[str, Readout]:
    """By name, the readouts that the algorithm needs from before the updates."""
    reference = {"ref_logprobs": readouts.of(readouts.logprobs, REFERENCE)} if algorithm.declared.uses_reference else {}
    return {**algorithm.declared.reads, **reference}


def with_read(batch: Batch, found: Outputs) -> Batch:
    """The batch with readouts from before the updates, each put into its field."""
    known = _known(batch) | dict(found)
    old_logprobs, ref_logprobs, _ = known.pop("logprobs"), known.pop("ref_logprobs"), known.pop(ROUTES, None)
    old = {name: value for name, value in known.items() if value is not None}
    return replace(batch, old_logprobs=old_logprobs, ref_logprobs=ref_logprobs, old=old)


def _known(batch: Batch) -> dict[str, Any]:
    return {"logprobs": batch.old_logprobs, "ref_logprobs": batch.ref_logprobs, **batch.old}


@jax.named_scope("reference")
def _read(algorithm: Algorithm, batch: Batch, models: Probe) -> Batch:
    """Fills in what the parts read and the batch lacks."""
    missing = {name: readout for name, readout in wanted(algorithm).items() if _known(batch).get(name) is None}
    return with_read(batch, models.read(batch, missing) if missing else {})
