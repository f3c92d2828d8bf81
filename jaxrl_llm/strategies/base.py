"""A strategy: a Python function that decides which episodes a step plays, and what each of them earns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxrl_llm.errors import UserError, require
from jaxrl_llm.extras import SPAN_REWARDS, STEP_LABELS, check_unreserved
from jaxrl_llm.parts import POLICY, Model, Part, traits
from jaxrl_llm.rollout import Episode, Role, Sampling
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.rollout.transcripts import AGENT
from jaxrl_llm.types import Prompts

if TYPE_CHECKING:
    from jaxrl_llm.strategies.game import Game

STRATEGY = "strategy"
"""The key of a strategy's memory in `TrainState.memory`."""


@dataclass(frozen=True, eq=False)
class Strategy(Part):
    """A Python function `strategy(game) -> groups` that decides which episodes a step plays. A group is a list of
    episodes that share a prompt. It must do the same on every host.
    """

    role: str = "strategy"
    roles: tuple[Role, ...] = (AGENT,)
    """The first plays `game.starts`, and `reward/mean` is its."""
    notes: tuple[str, ...] = ()
    """The names of those on the turns that go into `batch.extras`."""
    answer: "Callable[[Game], Sequence[Episode]] | None" = None
    """For evaluation, one episode for each of `game.starts`. By default the first role plays alone."""
    memory_bytes: int | Callable[[Prompts, Sampling], int] = 0
    """The room that `game.memory` has in a checkpoint, as JSON. It may depend on the shapes of a batch."""
    reshapes: bool = False
    """Whether its groups may be other than one for each prompt, of at most `group_size` episodes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [role.name for role in self.roles]
        require(0 < len(names) == len(set(names)), f"A strategy needs roles with names of their own, not {names}.")
        require(self.roles[0].is_trained, f"A strategy's first role must be trained, but '{names[0]}' is frozen.")
        for name in {*self.notes} - {SPAN_REWARDS, STEP_LABELS}:  # A note can supply these two, a number a token.
            check_unreserved(name, "A note")

    def room(self, prompts: Prompts | None, sampling: Sampling) -> int:
        if not callable(self.memory_bytes):
            return self.memory_bytes
        if prompts is None:
            raise UserError("This algorithm keeps episodes for later steps. Call `step.init(params, key, prompts)`.")
        return self.memory_bytes(prompts, sampling)

    @property
    def answers_on_host(self) -> bool:
        first = self.roles[0]
        return self.answer is not None or first.model != POLICY or first.episodes is not True

    @property
    def actors(self) -> dict[str, Model]:
        """By role: the trained models that stand in for the policy."""
        return {role.name: role.model for role in self.roles if role.is_trained and role.model != POLICY}


def strategy(*roles: Role, **declarations: Any) -> Callable[[Callable[["Game"], Groups]], Strategy]:
    """A decorator that declares a strategy's `roles`, and any other fields of `Strategy`."""
    require(all(isinstance(role, Role) for role in roles), "Write `@strategy()`, or give it each `Role`.")
    has_roles = [role.model for role in roles or (AGENT,) if role.is_trained] != [POLICY]
    declarations = {"reshapes": has_roles} | declarations
    declarations["traits"] = (*declarations.get("traits", ()), *[traits.ROLES] * has_roles)
    return Strategy.using(roles=roles or (AGENT,), models=tuple(role.model for role in roles), **declarations)


@strategy()
def independent(game: "Game") -> Groups:
    """The plain strategy: `group_size` independent episodes from each prompt."""
    return game.groups(game.starts)
