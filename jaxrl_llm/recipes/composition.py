"""The slots that a method fills, and how a user's changes meet a method's own choices."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxrl_llm import advantages, losses
from jaxrl_llm.advantages.base import as_advantage
from jaxrl_llm.curricula import Curriculum
from jaxrl_llm.data.preparations import Preparation
from jaxrl_llm.errors import require, unknown
from jaxrl_llm.losses.aggregation import Reduce
from jaxrl_llm.losses.base import Loss, LossFunction
from jaxrl_llm.losses.divergence import Estimator
from jaxrl_llm.losses.ratios import Ratio
from jaxrl_llm.losses.surrogates import Surrogate
from jaxrl_llm.losses.weights import Weight
from jaxrl_llm.parts import Coefficient, Model
from jaxrl_llm.responses import Refill, Source, sampled
from jaxrl_llm.rollout import ArrayEnvironment, Environment, Episodes
from jaxrl_llm.selections import Selection
from jaxrl_llm.strategies import Strategy
from jaxrl_llm.train import Algorithm
from jaxrl_llm.transforms import kl_reward
from jaxrl_llm.types import Advantage

_CLIPS = ("clip_low", "clip_high")
_OVERRULED = {"surrogate": _CLIPS, "loss": (*_CLIPS, "ratio", "surrogate", "weight", "importance_cap", "reduce")}
_LISTS = ("transforms", "filters", "hooks", "models")
_JOINED: dict[str, Callable[[Any, Any], Any]] = {
    "weight": losses.all_of,
    "regulariser": lambda own, added: Loss.of(own) + added,
    **dict.fromkeys(_LISTS, operator.add),
}


@dataclass(frozen=True)
class Slots:
    """The settings that every recipe takes as keywords. The defaults are GRPO's, and `Algorithm` explains those that it
    shares.
    """

    advantage: Advantage | None = field(default_factory=advantages.group_normalised)
    ratio: Ratio = losses.token_ratio
    surrogate: Surrogate | None = None
    """By default `clip(clip_low, clip_high)`."""
    clip_low: float = 0.2
    clip_high: float = 0.2
    weight: Weight | None = None
    importance_cap: float = 0.0
    """Above 0, also weights by `truncated_importance`."""
    reduce: Reduce = losses.sequence_mean
    loss: LossFunction | None = None
    """Takes the place of the policy gradient that the slots from `ratio` to `reduce` make."""
    regulariser: LossFunction | None = None
    kl_coef: Coefficient = 0.0
    kl_in: str = "loss"
    kl_estimator: Estimator | None = None
    """By default k3 in the "loss", and k1 in the "reward"."""
    among: Selection | None = None
    """The responses that advantage, loss and KL term see. The regulariser sees all."""
    responses: Source = field(default_factory=sampled)
    environment: Environment | ArrayEnvironment | None = None
    max_turns: int = 5
    max_observation_tokens: int = 500
    tool_timeout: float = 60.0
    strategy: Strategy | None = None
    curriculum: Curriculum | None = None
    refill: Refill | None = None
    examples: Preparation | None = None
    transforms: Sequence[Callable[..., Any]] = ()
    filters: Sequence[Selection] = ()
    hooks: Sequence[Callable[..., Any]] = ()
    models: Sequence[Model] = ()
    mask_truncated: bool = False
    update_epochs: int = 1
    minibatches: int = 1

    def algorithm(self) -> Algorithm:
        """The algorithm that these settings describe."""
        if self.kl_in not in ("loss", "reward"):
            raise unknown("kl_in", self.kl_in, ("loss", "reward"))
        shared = {
            slot.name: getattr(self, slot.name)
            for slot in dataclasses.fields(Algorithm)
            if slot.name not in ("episodes", "held")
        }
        if self.environment is not None:
            shared["episodes"] = Episodes(
                self.environment, self.max_turns, self.max_observation_tokens, self.tool_timeout
            )
        loss = self._policy_gradient() if self.loss is None else Loss.of(self.loss, "loss")
        if self.kl_coef and self.kl_in == "reward":
            shared["transforms"] = (*self.transforms, kl_reward(self.kl_coef, self.kl_estimator or losses.k1))
        elif self.kl_coef:
            reduce = self.reduce if self.loss is None else losses.token_mean
            loss += losses.kl(self.kl_coef, self.kl_estimator or losses.k3, reduce)
        if self.among is not None:
            loss = loss.over(self.among)
            shared["advantage"] = self.advantage and as_advantage(self.advantage).over(self.among)
        shared["loss"] = loss if self.regulariser is None else loss + self.regulariser
        return Algorithm(**shared)

    def _policy_gradient(self) -> Loss:
        weight = self.weight
        if self.importance_cap:
            correction = losses.truncated_importance(self.importance_cap)
            weight = correction if weight is None else losses.all_of(weight, correction)
        surrogate = losses.clip(self.clip_low, self.clip_high) if self.surrogate is None else self.surrogate
        return losses.policy_gradient(self.ratio, surrogate, self.reduce, weight)


def compose(changes: Mapping[str, Any], **own: Any) -> Algorithm:
    """Makes an `Algorithm` from GRPO's settings and some changes to them. It is the usual way to write a new method.

    A user's weight, regulariser and lists join the method's own. Any other change takes its slot's place.

    Args:
        changes: the `Slots` that the method's user has set.
        own: the `Slots` that set the method apart from GRPO.

    Example:
        >>> def my_method(**changes):
        ...     return jrl.recipes.compose(changes, advantage=jrl.advantages.leave_one_out(), clip_high=0.28)
        >>> my_method(update_epochs=2).update_epochs
        2
    """
    names = [slot.name for slot in dataclasses.fields(Slots)]
    for name in changes.keys() - names:
        raise unknown("argument", name, names)
    slots: dict[str, Any] = own | {name: tuple(own.get(name, ())) for name in _LISTS}
    for name, value in changes.items():
        if name in _LISTS:
            value = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
        if name in _JOINED and slots.get(name) is not None:
            value = slots[name] if value is None else _JOINED[name](slots[name], value)
        slots[name] = value
    for ruler, subjects in _OVERRULED.items():
        for name in subjects if slots.get(ruler) is not None else ():
            require(
                not changes.get(name),
                f"`{name}` would be ignored, since this algorithm has a `{ruler}` of its own. Give it as an argument "
                f"of the {ruler}, or leave it out.",
            )
    for name in ("kl_in", "kl_estimator"):
        require(name not in changes or bool(slots.get("kl_coef")), f"`{name}` would be ignored. Set kl_coef above 0.")
    for name in changes.keys() & {"max_turns", "max_observation_tokens", "tool_timeout"}:
        require(slots.get("environment") is not None, f"`{name}` would be ignored. Set an `environment`.")
    if "advantage" not in slots and slots.get("loss") is not None and not Loss.of(slots["loss"]).uses_advantages:
        slots["advantage"] = None
    return Slots(**slots).algorithm()
