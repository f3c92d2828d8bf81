"""Loading the models that an algorithm or a reward names by their `source`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import jax

from jaxrl_llm.core.algorithm import Algorithm
from jaxrl_llm.core.checks import check_can_score
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.models import Policy, load_policy
from jaxrl_llm.models.loading import folder_reader
from jaxrl_llm.parts import Model
from jaxrl_llm.types import Params


def other_policies(policy: Policy, algorithm: Algorithm, given: Mapping[str, Policy]) -> dict[str, Policy]:
    """By name, the models that are not copies of the policy: those `given`, and those that have a source."""
    models = dict(given)
    for name, model in algorithm.other_models.items():
        if name in models:
            has_same_devices = models[name].mesh.devices.ravel().tolist() == policy.mesh.devices.ravel().tolist()
            if has_same_devices and models[name].mesh != policy.mesh:
                models[name] = models[name].on(policy.mesh)
        elif model.source:
            models[name] = described(policy, model, model.source)
    return models


def described(policy: Policy, model: Model, source: str | Path) -> Policy:
    """The model as the config and tokenizer at `source` describe it, on the policy's devices."""
    loaded = load_policy(source, policy.dtype, policy.mesh, value_head=model.value_head, scores=model.scores)
    return replace(loaded, backend=policy.backend)


def read_sources(phases: Phases, skip: Collection[str] = ()) -> dict[str, Params]:
    """By name, the weights of the models that have a source."""
    models = [model for name, model in phases.algorithm.other_models.items() if name not in skip]
    for model in models:
        check_can_score(model)
    return {model.name: _read(phases, model) for model in models if model.source}


def _read(phases: Phases, model: Model) -> Params:
    """A frozen model is rounded on the host, so that the devices never hold it in float32."""
    policy = phases.learner.models[model.name]
    like = policy.abstract_params
    if model.name in phases.algorithm.frozen_models and model.blend == 1:
        like = jax.tree.map(lambda x, held: x.update(dtype=held.dtype), like, jax.eval_shape(policy.narrowed, like))
    return folder_reader(policy, model.source)(like)
