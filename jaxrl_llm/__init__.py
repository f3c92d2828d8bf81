"""Reinforcement learning on language models as pure, jitted, sharded JAX functions.

Names are imported on first use, so `import jaxrl_llm` and `jaxrl-llm --help` do not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_llm import (
        advantages,
        chat,
        curricula,
        data,
        envs,
        evaluate,
        functional,
        hooks,
        judges,
        launch,
        losses,
        masked,
        models,
        parallel,
        parts,
        readouts,
        recipes,
        responses,
        rewards,
        rollout,
        sandbox,
        selections,
        strategies,
        train,
        transforms,
        verifiers,
    )
    from jaxrl_llm.errors import UserError
    from jaxrl_llm.rollout import Sampling
    from jaxrl_llm.train import Algorithm, Microbatching, TrainState, make_step
    from jaxrl_llm.types import Batch, Chunk, Images, Origin, Params, Prompts, Rollout, Score, Stop, Stored

__all__ = [
    "Algorithm",
    "Batch",
    "Chunk",
    "Images",
    "Microbatching",
    "Origin",
    "Params",
    "Prompts",
    "Rollout",
    "Sampling",
    "Score",
    "Stop",
    "Stored",
    "TrainState",
    "UserError",
    "advantages",
    "chat",
    "curricula",
    "data",
    "envs",
    "evaluate",
    "functional",
    "hooks",
    "judges",
    "launch",
    "losses",
    "make_step",
    "masked",
    "models",
    "parallel",
    "parts",
    "readouts",
    "recipes",
    "responses",
    "rewards",
    "rollout",
    "sandbox",
    "selections",
    "strategies",
    "train",
    "transforms",
    "verifiers",
]

_HOMES = {
    "UserError": "errors",
    "Sampling": "rollout",
    **dict.fromkeys(["Algorithm", "Microbatching", "TrainState", "make_step"], "train"),
    **dict.fromkeys(
        ["Batch", "Chunk", "Images", "Origin", "Params", "Prompts", "Rollout", "Score", "Stop", "Stored"], "types"
    ),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
