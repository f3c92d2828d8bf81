"""The text in `run.json` for a part that a config gave as an object. Resuming compares that text."""

import collections
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl_llm.calls import CALL, Call, call_of
from jaxrl_llm.launch.expressions import NAMES
from jaxrl_llm.parts import Part

_DEPTH = 8  # A function may enclose itself.
_OPERATORS = {"__add__": "+", "__sub__": "-", "__mul__": "*"}
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?:(?P<variable>\w+)=)?(?P<number>-?\d[\d.]*(?:e[-+]\d+)?|(?:True|False|None|-?inf|nan)\b)"
    r"|\w+=|(?P<name>[A-Za-z_]\w*)(?:\.<?\w+>?)*"
)


def spelled(value: Any, depth: int = _DEPTH) -> str:
    """The public calls that made `value`, as a config could write them. It is the same in every process."""
    if name := _public_names().get(id(value)):
        return name
    if call := call_of(value):
        return _spelled_call(call, depth)
    if isinstance(value, Part):
        return spelled(value.function, depth)
    if inspect.isfunction(value):
        enclosed = {name: spelled(x, depth - 1) for name, x in _enclosed(value, depth).items()}
        if _is_ours(value):  # Its part was made without a recorded call. Its variables' names are private.
            return f"{value.__qualname__.partition('.')[0]}({', '.join(sorted(enclosed.values()))})"
        return f"{value.__qualname__}({', '.join(f'{name}={text}' for name, text in enclosed.items())})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(spelled(item, depth) for item in value)}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {spelled(item, depth)}' for key, item in value.items())}}}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = {x.name: getattr(value, x.name) for x in dataclasses.fields(value) if x.init}
        defaults = {x.name: x.default for x in dataclasses.fields(value)}
        return f"{type(value).__name__}({', '.join(_keywords(given, defaults, depth))})"
    return _plain(value)


def matches_format_1(stored: str, value: Any) -> bool:
    """Whether `stored`, which release 76adbda wrote, describes `value`.

    That release wrote a part's inner functions and their variables. Only the public names and the values in its text
    are compared, so the private ones are free to change.
    """
    foreign: set[str] = set()
    now = _as_in_format_1(value, foreign)
    names = {*NAMES, *foreign}
    if _names_and_values(stored, names) != _names_and_values(now, names):
        return False
    before, after = _public_arguments(stored), _public_arguments(now)
    return all(before[name] == after[name] for name in before.keys() & after.keys())


def _spelled_call(call: Call, depth: int) -> str:
    parameters = call.arguments.signature.parameters
    given = dict(call.arguments.arguments)
    if call.name in _OPERATORS:
        left, right = (spelled(x, depth) for x in given.values())
        return f"({left} {_OPERATORS[call.name]} {right})"
    owner = f"{spelled(given.pop('self'), depth)}." if "self" in given else ""
    by_place = []
    if any(parameters[name].kind is inspect.Parameter.VAR_POSITIONAL for name in given):
        by_place, given = [spelled(x, depth) for x in call.arguments.args], call.arguments.kwargs
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return f"{owner}{call.name}({', '.join([*by_place, *_keywords(given, defaults, depth)])})"


def _keywords(given: Mapping[str, Any], defaults: Mapping[str, Any], depth: int) -> Iterator[str]:
    """Arguments at their defaults are left out, so that a function can gain one."""
    for name, value in given.items():
        text = spelled(value, depth)
        if name not in defaults or text != spelled(defaults[name], depth):
            yield f"{name}={text}"


def _as_in_format_1(value: Any, foreign: set[str], depth: int = _DEPTH) -> str:
    """What that release would write for `value`. The names of functions that are not ours are added to `foreign`."""
    if isinstance(value, Part):
        return _as_in_format_1(value.function, foreign, depth)
    if inspect.isfunction(value):
        if _is_ours(value):
            value = inspect.unwrap(value, stop=lambda function: "<locals>" in function.__qualname__)
        else:
            foreign.add(value.__qualname__.partition(".")[0])
        enclosed = (f"{k}={_as_in_format_1(x, foreign, depth - 1)}" for k, x in _enclosed(value, depth).items())
        return f"{value.__qualname__}({', '.join(enclosed)})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_in_format_1(item, foreign, depth) for item in value)}]"
    if not _is_ours(type(value)) and not isinstance(value, bool | int | float | str | dict | None):
        foreign.add(type(value).__name__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [x for name, x in vars(value).items() if name != CALL]
        return type(value).__name__ + _as_in_format_1(fields, foreign, depth)
    return _plain(value)


def _names_and_values(text: str, names: set[str]) -> collections.Counter[str]:
    tokens = _TOKEN.finditer(text)
    return collections.Counter(
        x["text"] or x["number"] or x["name"] for x in tokens if x["text"] or x["number"] or x["name"] in names
    )


def _public_arguments(text: str) -> dict[str, list[str]]:
    """The numbers in variables that have the name of a parameter of one of the text's public functions."""
    tokens = list(_TOKEN.finditer(text))
    functions = filter(inspect.isfunction, (NAMES.get(x["name"]) for x in tokens))
    parameters = {name for function in functions for name in inspect.signature(function).parameters}
    named = {x["variable"] for x in tokens} & parameters
    return {name: sorted(x["number"] for x in tokens if x["variable"] == name) for name in named}


@functools.cache
def _public_names() -> dict[int, str]:
    return {id(x): name for name, x in NAMES.items() if callable(x) or dataclasses.is_dataclass(x)}


def _enclosed(function: Any, depth: int) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals if depth > 0 else {}


def _is_ours(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] == "jaxrl_llm"


def _plain(value: Any) -> str:
    ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    return re.sub(r" at 0x[0-9a-f]+", "", repr(ordered))
