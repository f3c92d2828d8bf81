"""The ways to say which model is meant."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from jaxrl_llm.chat.base import ChatModel
from jaxrl_llm.chat.local import Local
from jaxrl_llm.errors import UserError, require

Named: TypeAlias = ChatModel | str | Path | None
"""A hub id or a folder stands for `Local` of it, and None for the default."""

_default = contextvars.ContextVar[ChatModel | None]("default_model", default=None)


class _Policy(ChatModel):
    def __repr__(self) -> str:
        return "POLICY"

    def _replies(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UserError(
            "POLICY stands for the weights in training, and only a run's reward has those. Name a model's folder or "
            "hub id instead, or in Python give `chat.Loaded(policy, params)`."
        )

    _logprobs = _replies


POLICY: ChatModel = _Policy()
"""The policy as a chat model, for a reward that has it judge its own responses."""


@contextlib.contextmanager
def default_model(model: Named) -> Iterator[None]:
    """A context in which judges, tools and simulated users that name no model get this one.

    One that is named by a hub id or a folder gets this one's `template_arguments`.
    """
    token = _default.set(resolve(model) if model else _default.get())
    try:
        yield
    finally:
        _default.reset(token)


def resolve(model: Named) -> ChatModel:
    """The `ChatModel` for a hub id, a folder or a `ChatModel`. None stands for the `default_model`."""
    found = _default.get() if model is None else model
    if found is None:
        raise UserError(
            "No model is named for a judge or helper. Give it model='HUB_ID_OR_FOLDER' or model=Endpoint(url, name); "
            "`score` and `audit` also take --model."
        )
    if isinstance(found, ChatModel):
        return found
    require(isinstance(found, str | Path), f"A model must be a hub id, a folder or an Endpoint, not {found!r:.60}.")
    require("://" not in str(found), "A model's address goes in Endpoint(url, name).")
    default = _default.get()
    return Local(found, template_arguments=default._template_arguments if isinstance(default, Local) else None)
