"""The forms in which families of models write tool calls.

Each reader gives a list of {"name": ..., "arguments": {...}}, with None for a call that cannot be read.
"""

import ast
import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl_llm.verifiers.answers import structured
from jaxrl_llm.verifiers.reader.calls import OPEN, tool_calls_in

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_MISTRAL_NAME = re.compile(r"([^\[]*)\[ARGS\]\s*")


class CallForm(NamedTuple):
    read: Callable[[str], list[Any]]
    instruction: str | None = None
    """Tells a model how to write one. Without it, the model's chat template describes the tools and the form."""
    arguments_are_text: bool = False
    """Whether only a tool's annotations can tell the number 3 from the text "3"."""


class _Elements(NamedTuple):
    """The parts of a call whose arguments are each between tags."""

    name: re.Pattern[str]
    key: re.Pattern[str]
    after_value: str
    end: re.Pattern[str]
    margin: str = ""
    """May stand on each side of a value without being part of it."""


_QWEN = _Elements(
    re.compile(r"\s*<function=([^<>]+)>"),
    re.compile(r"\s*<parameter=([^<>]+)>"),
    "</parameter>",
    re.compile(r"\s*</function>"),
    margin="\n",
)
_GLM = _Elements(
    re.compile(r"\s*([^<\s]+)"),
    re.compile(r"\s*<arg_key>([^<>]+)</arg_key>\s*<arg_value>"),
    "</arg_value>",
    re.compile(r"\s*</tool_call>"),
)


def _hermes(text: str) -> list[Any]:
    return [call for block in tool_calls_in(text) for call in block.values or [None]]


def _llama(text: str) -> list[Any]:
    return [structured(text)] if re.match(r'\s*\{\s*"(name|type)"', text) else []


def _in_elements(form: _Elements, text: str) -> list[Any]:
    """Reading ends at a broken call, since nothing tells where its last value ends."""
    calls: list[Any] = []
    at = 0
    while (start := text.find(OPEN, at)) >= 0:
        if not (name := form.name.match(text, start + len(OPEN))):
            return [*calls, None]
        arguments, at = {}, name.end()
        while (key := form.key.match(text, at)) and (stop := text.find(form.after_value, key.end())) >= 0:
            arguments[key[1].strip()] = text[key.end() : stop].removeprefix(form.margin).removesuffix(form.margin)
            at = stop + len(form.after_value)
        if not form.end.match(text, at):
            return [*calls, None]
        calls.append({"name": name[1].strip(), "arguments": arguments})
    return calls


def _mistral(text: str) -> list[Any]:
    calls: list[Any] = []
    marker, at = "[TOOL_CALLS]", 0
    while (start := text.find(marker, at)) >= 0:
        if not (name := _MISTRAL_NAME.match(text, start + len(marker))):
            return [*calls, None]
        try:
            arguments, at = json.JSONDecoder().raw_decode(text, name.end())
        except (ValueError, RecursionError):
            return [*calls, None]
        calls.append({"name": name[1].strip(), "arguments": arguments})
    return calls


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _olmo(text: str) -> list[Any]:
    """Calls in Python's syntax, one to a line. They are parsed, and never run."""
    _, opened, inside = text.partition("<function_calls>")
    if not opened:
        return []
    try:
        module = _WithJsonConstants().visit(ast.parse(inside.rsplit("</function_calls>", 1)[0].strip()))
        return [_python_call(statement) for statement in module.body] or [None]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return [None]


def _python_call(statement: ast.stmt) -> Any:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name), [], keywords)) if all(x.arg for x in keywords):
            arguments = {x.arg: ast.literal_eval(x.value) for x in keywords}
            return {"name": name, "arguments": json.loads(json.dumps(arguments))}  # Refuses what JSON lacks.
    return None


CALL_FORMS = {
    "hermes": CallForm(_hermes, 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'),
    "llama3": CallForm(_llama, 'To call one, reply with nothing but {"name": ..., "parameters": {...}}.'),
    "qwen3_5": CallForm(functools.partial(_in_elements, _QWEN), arguments_are_text=True),
    "glm": CallForm(functools.partial(_in_elements, _GLM), arguments_are_text=True),
    "mistral": CallForm(_mistral),
    "olmo3": CallForm(_olmo),
}
