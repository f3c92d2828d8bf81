"""Letting a run outlast the folders that it was started from, which may be moved with it or deleted."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm import models
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch.stage_models import StageModels
from jaxrl_llm.train import Algorithm, Step
from jaxrl_llm.train.model_sources import described


def found_again(directory: RunDirectory, source: str) -> str:
    """The path that has the longest end in common with `source`, below a folder that holds the run."""
    if "," in source and not Path(source).exists():
        return ",".join(found_again(directory, part) for part in source.split(","))
    if not is_gone(source):
        return source
    parts = Path(source).parts
    candidates = (folder.joinpath(*parts[n:]) for n in range(1, len(parts)) for folder in directory.path.parents)
    return str(next((path for path in candidates if path.exists()), source))


def is_gone(source: Any) -> bool:
    return isinstance(source, str) and Path(source).is_absolute() and not Path(source).exists()


def is_same_place(stored: Any, given: str) -> bool:
    """Whether a path that is gone has only moved, or is named as before. The checkpoints have what it held."""
    return is_gone(stored) and Path(stored).name == Path(given).expanduser().resolve().name


def keep_sources(directory: RunDirectory, steps: Sequence[Step], replace: bool) -> None:
    """Copies the config and tokenizer of each model that has a source, so that the run outlasts that folder."""
    for stage, step in enumerate(steps):
        for name in (name for name, model in step.algorithm.other_models.items() if model.source):
            folder = directory.description_of(name, stage)
            if replace:
                shutil.rmtree(folder, ignore_errors=True)
            if not folder.exists():
                models.copy_description(step.generation.policies[name], folder)


def kept_sources(
    directory: RunDirectory, stage_models: Sequence[StageModels], policy: models.Policy
) -> list[dict[str, models.Policy]]:
    """For each stage, the models whose description the run has kept."""

    def of_stage(stage: int, algorithm: Algorithm) -> dict[str, models.Policy]:
        sourced = {name: x for name, x in algorithm.other_models.items() if x.source}
        folders = {name: directory.description_of(name, stage) for name in sourced}
        return {name: described(policy, sourced[name], x) for name, x in folders.items() if x.exists()}

    return [of_stage(stage, own.algorithm) for stage, own in enumerate(stage_models)]
