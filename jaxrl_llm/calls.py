"""Lets a part remember the public call that made it, so that a run can store it as `clip(high=0.28)`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Made = TypeVar("_Made")

CALL = "_made_by"
"""The attribute in which a part keeps its `Call`."""


class Call(NamedTuple):
    name: str
    arguments: inspect.BoundArguments


def recorded(factory: Callable[_Arguments, _Made]) -> Callable[_Arguments, _Made]:
    """A decorator for a public function or method that makes a part. The part then has a `call_of`."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Made:
        made = factory(*arguments, **keywords)
        is_new = all(made is not given for given in (*arguments, *keywords.values()))
        if is_new and hasattr(made, "__dict__"):
            vars(made)[CALL] = Call(factory.__name__, signature.bind(*arguments, **keywords))
        return made

    return make


def call_of(part: Any) -> Call | None:
    """The call that made `part`, or None if no recorded function did."""
    return getattr(part, "__dict__", {}).get(CALL)
