"""Which models each stage of a run has besides the policy, and where their weights come from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxrl_llm.core.checks import check_can_score
from jaxrl_llm.errors import require, unknown
from jaxrl_llm.launch.builders import SAMPLER
from jaxrl_llm.launch.stages import Stage, naming
from jaxrl_llm.parts import Model
from jaxrl_llm.rewards import Reward
from jaxrl_llm.train import Algorithm


class StageModels(NamedTuple):
    algorithm: Algorithm
    """It holds all the stage's models, each with its source."""
    inherited: tuple[str, ...]
    """Those that go on from the stage before."""


def with_rewards(algorithm: Algorithm, reward: Reward, eval_reward: Reward) -> Algorithm:
    """Holding the models that a stage's reward reads in training, and its `eval_reward` in evaluation."""
    return algorithm.holding(*reward.models * algorithm.samples, *eval_reward.models * algorithm.objective.uses_policy)


def assign_models(stages: Sequence[Stage], algorithms: Sequence[Algorithm]) -> list[StageModels]:
    """A model that a stage trains goes on to the later ones that use its name, unless they give it another source.

    One that is trained without the policy is that stage's whole result, so it is kept to the end of the run.
    """
    _check_all_are_used(stages, algorithms)
    stage_models, trained, results = [], dict[str, Model](), set[str]()
    for number, (stage, algorithm) in enumerate(zip(stages, algorithms, strict=True)):
        sources = {name: source for name, source in stage.config.models.items() if source}
        wanted = results.union(*(later.other_models for later in algorithms[number:]))
        carried = {name: x for name, x in trained.items() if name in wanted and sources.get(name, x.source) == x.source}
        given = [replace(x, source=sources[name]) for name, x in algorithm.other_models.items() if name in sources]
        with naming(stage):
            algorithm = algorithm.holding(*given, *(replace(x, trained=False) for x in carried.values()))
            for name, model in algorithm.other_models.items():
                _check_same_heads(model, carried[name]) if name in carried else check_can_score(model)
        stage_models.append(StageModels(algorithm, tuple(carried)))
        learning = {name: x for name, x in algorithm.other_models.items() if x.trained}
        trained, results = carried | learning, results.union(() if algorithm.objective.uses_policy else learning)
    return stage_models


def places_for(algorithm: Algorithm, places: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a stage's models. Where the policy rests, the model that learns has the trainer's devices."""
    return {name: x for name, x in places.items() if name in algorithm.other_models and algorithm.objective.uses_policy}


def check_places(places: Mapping[str, Any], algorithms: Iterable[Algorithm]) -> None:
    known = [SAMPLER, *(name for algorithm in algorithms for name in algorithm.other_models)]
    for name in {*places} - {*known}:
        raise unknown("config key", f"placement.{name}", [f"placement.{name}" for name in known])


def _check_same_heads(model: Model, earlier: Model) -> None:
    heads = [(x.value_head, x.scores and (x.scores.labels, x.scores.gate)) for x in (model, earlier)]
    require(heads[0] == heads[1], f"An earlier stage trains '{model.name}' with other heads. Rename one of the two.")


def _check_all_are_used(stages: Sequence[Stage], algorithms: Sequence[Algorithm]) -> None:
    used = {name for algorithm in algorithms for name in algorithm.other_models}
    for name in {name for stage in stages for name, source in stage.config.models.items() if source} - used:
        require(bool(used), f"models.{name} would be ignored: this run uses no model but the policy. Leave it out.")
        raise unknown("config key", f"models.{name}", [f"models.{name}" for name in used])
