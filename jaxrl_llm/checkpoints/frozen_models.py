"""The models that training does not change. Each is written once, and checkpoints refer to it."""

import sys
from collections.abc import Mapping
from pathlib import Path

from etils import epath

from jaxrl_llm.checkpoints.mirror import reaching
from jaxrl_llm.checkpoints.store import CheckpointStore
from jaxrl_llm.errors import require
from jaxrl_llm.parallel import hosts
from jaxrl_llm.types import Params


class FrozenModels:
    """`NAME/STEP/` holds the weights that the model NAME has had since that step of the run.

    Only checkpoints after STEP refer to it. So a run that starts from STEP may replace it, and a kill meanwhile
    harms no checkpoint. Every host must call `write` and `prune`.
    """

    def __init__(self, path: Path | epath.Path) -> None:
        self._path = epath.Path(path)

    def write(self, name: str, step: int, weights: Params) -> None:
        """Returns once the weights are on disk."""
        folder = self._path / name / str(step)
        with hosts.together("writing a frozen model"), reaching(folder):
            if hosts.is_leader() and folder.exists():  # From a run that ended before its next checkpoint.
                folder.rmtree()
        with CheckpointStore(folder.parent, keep=sys.maxsize) as store:
            store.save(step, {"params": weights})

    def read(self, name: str, step: int, like: Params) -> Params:
        """All or some of the weights, with the types and shardings of `like`."""
        folder = self._path / name / str(step)
        require(folder.exists(), f"The weights of the model '{name}' are missing from {folder}. Put that folder back.")
        with CheckpointStore(folder.parent) as store:
            return store.restore(step, {"params": like}, partial=True)["params"]

    def prune(self, before: int, needed: Mapping[str, int]) -> None:
        """Deletes what was written before the step `before`, except for the step that `needed` gives for a model."""
        with hosts.together("deleting old frozen models"), reaching(self._path):
            if not (hosts.is_leader() and self._path.exists()):
                return
            for model in filter(lambda path: path.is_dir(), self._path.iterdir()):
                steps = [int(folder.name) for folder in model.iterdir() if folder.name.isdigit()]
                for step in steps:
                    if step < before and step != needed.get(model.name):
                        (model / str(step)).rmtree()
