"""The layout and sizes that a run chooses for its devices. `run.json` keeps them, so that resuming repeats them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxrl_llm.errors import require
from jaxrl_llm.launch import builders, resume
from jaxrl_llm.models import Policy
from jaxrl_llm.models.meshes import Axes
from jaxrl_llm.parallel.capacity import GIB
from jaxrl_llm.plan import footprint
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.train import Step

_log = logging.getLogger(__name__)


class Sizing:
    """Chooses anew unless the run was sized under the same layout keys, on as many like devices with no more memory.

    Args:
        policy: on the config's plain mesh.
        stored: what `record` gave when the run last started, if it did.
    """

    def __init__(self, config: ConfigDict, policy: Policy, stored: Mapping[str, Any] | None) -> None:
        self._circumstances = {
            "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            "given": {key: value for key, value in resume.settings(config).items() if resume.is_layout(key)},
        }
        is_same = stored and all(stored[key] == value for key, value in self._circumstances.items())
        self._stored = stored if stored and is_same and stored["capacity_bytes"] <= policy.backend.memory else None
        self._capacity = self._stored["capacity_bytes"] if self._stored else policy.backend.memory
        self._axes = Axes(**self._stored["axes"]) if self._stored else builders.choose_axes(config, policy)
        self._stages: list[dict[str, Any]] = []
        self.policy = policy.on(builders.make_mesh(config, self._axes))
        """On the run's mesh."""

    def sized(self, config: ConfigDict, workload: Workload) -> Step:
        """The step of the next stage, which has this `config`. Unless its sizes are stored, its update is compiled."""
        if self._stored:
            limits = self._stored["stages"][len(self._stages)]["limits"]
            found = footprint.Footprint(workload.limited(**limits))
        else:
            workload = footprint.counted(workload, config.speed.cache_tokens)
            found = footprint.fit(workload, _phases_to_compile(workload), may_cut_cache=not config.speed.cache_tokens)
            require(
                found.fits,
                f"The run does not fit: its {found.peak} needs {found.bytes_per_chip / GIB:,.2f} GiB of each device, "
                f"which has {found.capacity / GIB:,.2f} GiB. {found.advice()}",
            )
        step, speed = found.workload.step, found.choices()["speed"]
        limits = dict(
            cache_tokens=step.sampling.cache_tokens, activation_bytes=step.learner.microbatching.activation_bytes
        )
        self._stages.append({"speed": speed, "limits": limits})
        shown = [key for key in speed if step.algorithm.samples or key in ("microbatch_tokens", "remat")]
        _log.info("Sizes%s: %s.", ", as before" * bool(self._stored), ", ".join(f"speed.{x}={speed[x]}" for x in shown))
        return step

    def record(self) -> dict[str, Any]:
        """For `run.json`."""
        chosen = {"capacity_bytes": self._capacity, "axes": self._axes._asdict(), "stages": self._stages}
        return self._circumstances | chosen


def _phases_to_compile(workload: Workload) -> Sequence[str]:
    """On a CPU memory is seldom short, so only programs that the steps will use as they are get compiled ahead."""
    step, algorithm = workload.step, workload.step.algorithm
    if step.policy.mesh.devices.flat[0].platform != "cpu":
        return footprint.PHASES
    varies = algorithm.plays_on_host or algorithm.curriculum or workload.staleness or workload.batch.images
    if varies or step.places or workload.sampler_mesh:
        return ()
    has_shorter_rows = workload.prompt_tokens - 1 + workload.new_tokens > step.policy.backend.row
    return ("sampling",) if has_shorter_rows else footprint.PHASES
