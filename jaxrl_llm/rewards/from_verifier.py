"""From a check of one response to a reward."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.errors import UserError, describe, unknown
from jaxrl_llm.rewards.base import Reward, hosted, name_of, of_form
from jaxrl_llm.rewards.hosted import Completion, Hosted, Progress, cell
from jaxrl_llm.workers import in_parallel

_GIVEN: dict[str, Callable[[Completion, Progress], Any]] = {
    "completion": lambda x, progress: x.response,
    "prompt": lambda x, progress: x.prompt,
    "prompt_end": lambda x, progress: x.prompt_end,
    "raw_answer": lambda x, progress: x.example.raw_answer,
    "trainer_state": lambda x, progress: progress,
}


def each(
    verifier: Callable[..., Any],
    name: str | None = None,
    parts: Sequence[str] = (),
    waits: bool = False,
    **settings: Any,
) -> Reward:
    """A reward from a Python function of one response. It is the usual way to write your own.

    The function's first argument is the response's text. Its others are filled by name: from the data's columns, or
    with `prompt`, `prompt_end`, `raw_answer` or `trainer_state`. It returns a number, or None for unscored.

    Args:
        verifier: the function. Its keyword-only arguments are its settings.
        name: what it is logged as; by default the function's name.
        parts: if it returns a dictionary, the keys besides `"reward"`. Each is logged, and `"correct"` is what
            evaluation counts.
        waits: whether it mostly waits, as for another process, so that several are to run at once.
        settings: values for its keyword-only arguments.

    Example:
        >>> def mentions_answer(completion, answer):
        ...     return float(answer in completion)
        >>> (example,) = jrl.data.to_examples([{"question": "What is 2 + 3?", "answer": "5"}])
        >>> said = jrl.rewards.Completion(example, "It is 5.")
        >>> jrl.rewards.each(mentions_answer).of_text([said])["reward"].tolist()
        [1.0]
    """
    key, parameters = name or name_of(verifier), inspect.signature(verifier).parameters.values()
    _check_settings(key, {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}, settings)
    inputs = {p.name: p.default is p.empty for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}

    def score_one(progress: Progress, x: Completion) -> Any:
        found = {name: _GIVEN[name](x, progress) if name in _GIVEN else cell(x.example, name) for name in inputs}
        try:
            return verifier(
                **{name: value for name, value in found.items() if value is not None or inputs[name]}, **settings
            )
        except UserError as error:
            raise UserError(f"The reward '{key}', on {x.example.place}: {error}") from error
        except Exception as error:
            raise UserError(
                f"The reward '{key}' raised {describe(error)} on {x.example.place}. Check that row."
            ) from error

    def score(completions: Sequence[Completion], progress: Progress) -> list[Any]:
        run = functools.partial(score_one, progress)
        return in_parallel(run, completions) if waits else list(map(run, completions))

    needs = tuple(name for name, is_needed in inputs.items() if is_needed and name not in _GIVEN)
    return hosted(key, Hosted(score, tuple(parts), needs, rehearses=True))


def lifted(
    verifier: Callable[..., Any], *parts: str, waits: bool = False, is_of_form: bool = False
) -> Callable[..., Reward]:
    """A function that takes the verifier's settings, and a `name`, and makes its reward."""

    def make(name: str | None = None, **settings: Any) -> Reward:
        reward = each(verifier, name, parts, waits, **settings)
        return of_form(reward) if is_of_form else reward

    own = [p for p in inspect.signature(verifier).parameters.values() if p.kind is p.KEYWORD_ONLY]
    signature = inspect.signature(make)
    vars(make)["__signature__"] = signature.replace(parameters=[signature.parameters["name"], *own])
    make.__name__, make.__qualname__, make.__doc__ = verifier.__name__, verifier.__name__, verifier.__doc__
    return make


def _check_settings(name: str, known: dict[str, inspect.Parameter], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if key not in known:
            raise unknown(f"setting of the reward '{name}':", key, [*known, "name"])
        if typing.get_origin(kind := known[key].annotation) is typing.Literal and value not in typing.get_args(kind):
            raise unknown(key, str(value), typing.get_args(kind))
    for key in (
        key for key, parameter in known.items() if parameter.default is parameter.empty and key not in settings
    ):
        raise UserError(f"The reward '{name}' needs the setting '{key}'. Write {name}({key}=...).")
