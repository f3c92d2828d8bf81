"""The public names, and their signatures."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jaxrl_llm
from jaxrl_llm.parts import Part

# These classes are made by the library, and of those in the table only some members are for users.
_NOT_MADE_BY_USERS = ("Episode", "Game", "Image", "Policy", "Reward", "Step", "Syllabus", "Tokenizer", "Turn", "Video")
_ONLY = dict(
    Algorithm="samples reads_stored needs_value_head other_models",
    Course="start __call__",
    Dataset="indices batch",
    Episode="tokens text transcript rewarded with_turns before_turn before_token noting",
    Judge="verdicts step_verdicts preferences scores rankings answers values",
    Learner="read gradient",
    Loss="with_advantage",
    Player="__call__",
    Policy="mesh on vocab_size width abstract_params split join with_value_head with_scores __call__",
    Reward="names check of_text device_values scores renamed",
    Step="policy init abstract_state weights collect pool learn prepare train __call__",
    Tokenizer="load vocab_size token_bytes encode render decode",
    Turn="text seen token_at noting",
) | dict.fromkeys(["Formatting", "LoRA", "Microbatching", "Sampling", "ScoreHead", "Strategy"], "")
_HIDDEN_BASES = ("Phases", "_Views")


def public(module: Any = jaxrl_llm, prefix: str = "jrl") -> Iterator[tuple[str, Any]]:
    """Each name in an `__all__` that can be reached from the package's."""
    for name in module.__all__:
        found = getattr(module, name)
        yield from public(found, f"{prefix}.{name}") if inspect.ismodule(found) else [(f"{prefix}.{name}", found)]


def signature(found: Any) -> str:
    """Without annotations, whose spelling differs between versions of Python."""
    if inspect.isclass(found) and issubclass(found, enum.Enum):
        return f": {', '.join(f'{x.name}={x.value}' for x in found)}"
    if isinstance(found, Part):
        found = found.function
    is_ours = getattr(found, "__module__", "").startswith("jaxrl_llm")
    if not (is_ours and (inspect.isfunction(found) or inspect.isclass(found))):
        return ""
    if inspect.isclass(found) and (issubclass(found, Exception) or getattr(found, "_is_protocol", False)):
        return ""
    if found.__name__ in _NOT_MADE_BY_USERS:
        return ""
    given = inspect.signature(found).parameters.values()
    shown = [
        x.replace(annotation=x.empty, default=_Default.of(x.default)) for x in given if x.name not in ("self", "cls")
    ]
    return str(inspect.Signature([x for x in shown if not x.name.startswith("_")]))


@dataclasses.dataclass
class _Default:
    text: str

    def __repr__(self) -> str:
        return self.text

    @classmethod
    def of(cls, value: Any) -> Any:
        is_short = isinstance(value, bool | int | float | str | tuple | None) and len(repr(value)) < 40
        return value if is_short or value is inspect.Parameter.empty else cls("...")


def members(owner: Any) -> Iterator[tuple[str, Any]]:
    """A class's methods and properties, with those that it inherits from a class that is not public."""
    if not inspect.isclass(owner) or issubclass(owner, enum.Enum):
        return
    hidden_bases = [base for base in owner.__mro__[1:] if base.__name__ in _HIDDEN_BASES]
    for name, member in (item for holder in (owner, *hidden_bases) for item in vars(holder).items()):
        member = getattr(member, "__func__", member)
        is_method = inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
        is_for_users = name in _ONLY.get(owner.__name__, name).split()
        if is_method and is_for_users and (name == "__call__" or not name.startswith("_")):
            yield name, member
