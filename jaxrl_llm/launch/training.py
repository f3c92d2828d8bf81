"""Starting or resuming the run that a config describes. What can be checked is checked before a weight is read."""

import contextlib
import copy
import functools
import hashlib
import json
import logging
import shutil
from pathlib import Path

import jax
from ml_collections import ConfigDict

from jaxrl_llm import models
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.core.initial import initial_state
from jaxrl_llm.errors import require
from jaxrl_llm.launch import builders, resume, stages
from jaxrl_llm.launch.build_stage import Assembled, StagePlan
from jaxrl_llm.launch.config import flatten
from jaxrl_llm.launch.sizing import Sizing
from jaxrl_llm.launch.stage_models import StageModels, assign_models, check_places
from jaxrl_llm.launch.trained import describe_models
from jaxrl_llm.parallel import hosts
from jaxrl_llm.runtime.placement import put_in_place
from jaxrl_llm.train import TrainState
from jaxrl_llm.train.loop import Watcher
from jaxrl_llm.train.managed import ManagedStage
from jaxrl_llm.train.model_sources import read_sources
from jaxrl_llm.types import Params

_log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | Path, watcher: Watcher | None = None, profile: bool = False) -> TrainState:
    """Trains until `config.steps`, from the latest checkpoint in `workdir` if it has one. Every host calls this."""
    with contextlib.ExitStack() as held:
        with hosts.together("starting"):  # Mistakes in the config leave no trace on disk.
            plans, config = [StagePlan(stage, profile) for stage in stages.split(config)], copy.deepcopy(config)
            stage_models = assign_models([plan.stage for plan in plans], [plan.algorithm for plan in plans])
            config.model.value_head |= any(plan.algorithm.needs_value_head for plan in plans)
            options = builders.model_options(flatten(config))
            directory = RunDirectory(workdir, logs=hosts.is_leader())
            if hosts.is_leader():
                held.enter_context(directory.lock())
            stored, resumes = directory.read_manifest(), directory.has_steps()
        # Until it has taken a step, a directory is free for any config: the first may have been a mistake.
        owner, resumes = hosts.exchange([directory.owner, resumes], "starting")[0]
        with hosts.together("reading the model and the data"):
            require(
                directory.read_owner() == owner,
                f"The hosts do not see the same folder at {directory}. Use a gs:// path or a shared file system.",
            )
            if resumes:
                resume.check_same_meaning(stored["config"], config, str(directory))
            name, mesh = directory.base_model if resumes else config.model.name, builders.plain_mesh(config)
            policy = models.load_policy(name, config.model.dtype, mesh, kernels=config.speed.kernels, **options)
            sizing = Sizing(config, policy, stored.get("sizes") if resumes else None)
            assembled, data = _complete(
                plans, stage_models, sizing.policy, directory, stored["data"] if resumes else None
            )
            steps = [x.workload.step for x in assembled]
            check_places(config.placement, (step.algorithm for step in steps))
        manifest = {"config": resume.settings(config), "data": data, **describe_models(steps)}
        settings = {key: value for key, value in manifest["config"].items() if not resume.is_path(key)}
        _check_hosts_agree({"the data": data, "the config": settings})
        with hosts.together("compiling"):
            pairs = zip(plans, assembled, strict=True)
            managed = [plan.managed(own, sizing, directory, watcher or Watcher()) for plan, own in pairs]
        manifest["sizes"] = sizing.record()
        _check_hosts_agree({"the sizes that their devices allow": [x["speed"] for x in manifest["sizes"]["stages"]]})
        with hosts.together("writing run.json"):
            if hosts.is_leader():
                directory.write_manifest(manifest)
                if not resumes:
                    shutil.rmtree(directory.base_model, ignore_errors=True)
                    models.copy_description(policy, directory.base_model)
                directory.sync()

        for plan, stage in zip(plans, managed, strict=True):
            state = stage.run(functools.partial(_initial_state, plan, stage))
            if state is not None and stage.is_over:
                return state
            del state  # The next stage starts from the checkpoint, as it would after a break.
        raise AssertionError("The last stage ends the run.")


def _complete(
    plans: list[StagePlan],
    stage_models: list[StageModels],
    policy: models.Policy,
    directory: RunDirectory,
    stored: list[dict] | None,
) -> tuple[list[Assembled], list[dict]]:
    """Each stage, and what the manifest says of its data. No stage trains on rows that another evaluates on."""
    assembled, data = [], []
    for index, plan in enumerate(plans):
        config = plan.stage.config
        alike = (other for other in plans if other.stage.config.data.path == config.data.path)
        held_out = max(other.sources.rows_to_hold_out(other.stage.config) for other in alike)
        held_out = stored[index]["held_out_rows"] if stored else held_out
        assembled.append(plan.complete(policy, stage_models[index], min(held_out, len(plan.sources.rows) - 1)))
        data.append({"held_out_rows": held_out, "fingerprint": assembled[-1].dataset.fingerprint()})
        require(
            not stored or data[index] == stored[index],
            f"Cannot resume the run in {directory}: the examples from data.path ('{config.data.path}') are "
            "not those it was started with. Go back to those, or choose another --workdir.",
        )
    return assembled, data


def _initial_state(
    plan: StagePlan, stage: ManagedStage, params: Params | None, inherited: dict[str, Params]
) -> TrainState:
    config, step, key = plan.stage.config, stage.step, jax.random.key(plan.stage.config.seed)
    _log.info("Prompts come from %s.", config.data.path or f"the built-in task '{config.data.task}'")
    with hosts.together("loading the weights"):
        params = params or models.load_params(step.policy, config.model.name, config.seed)
        others = read_sources(step, skip=inherited)
    key = jax.random.fold_in(key, 2**31 + plan.stage.number) if plan.stage.number else key
    init = jax.jit(functools.partial(initial_state, step), donate_argnums=(0, 3, 4))
    return put_in_place(init(params, key, stage.first_prompts, others, inherited), step.runtime.placed)


def _check_hosts_agree(values: dict) -> None:
    """Hosts with different settings or data would hang, or train on a mixture without a sign."""
    for name, value in values.items():
        digests = hosts.exchange(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest(), "starting")
        if odd := [host for host, digest in enumerate(digests) if digest != digests[0]]:
            raise hosts.SharedError(f"Hosts 0 and {odd[0]} differ in {name}. Give all the same command and files.")
