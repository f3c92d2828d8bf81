"""Watches the library's functions as they run: which are called, and whether their shape annotations are true.

It hooks into the interpreter and wraps nothing, so the code under test is the code that users run.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import typing

import jax
import jaxtyping
import numpy as np

from jaxrl_llm.parts import Part


@dataclasses.dataclass
class Seen:
    called: set = dataclasses.field(default_factory=set)
    """Code objects."""
    checked: set = dataclasses.field(default_factory=set)
    """The names of the functions whose shapes were checked."""
    untrue: set = dataclasses.field(default_factory=set)

    def ran(self, value):
        function = inspect.unwrap(value.function if isinstance(value, Part) else value)
        return function.__code__ in self.called


@contextlib.contextmanager
def watching(*more_functions):
    seen, annotated, arguments = Seen(), _annotated_functions(more_functions), {}

    def on_event(frame, event, result):
        if event == "call":
            seen.called.add(frame.f_code)
            if frame.f_code in annotated:
                arguments[frame] = dict(frame.f_locals)
        elif event == "return" and frame in arguments:
            name, hints = annotated[frame.f_code]
            values = arguments.pop(frame) | {"return": result}
            seen.checked.add(name)
            seen.untrue.update(f"{name}: {x}" for x in _untrue(hints, values))

    sys.setprofile(on_event)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def _untrue(hints, values):
    """A letter must stand for one size in all of a call's annotations, and in all of one pytree's fields."""
    with jaxtyping.jaxtyped("context"):
        problems = [problem for name, hint in hints.items() for problem in _mismatches(name, hint, values.get(name))]
    for value in values.values():
        if dataclasses.is_dataclass(value) and type(value).__module__ == "jaxrl_llm.types" and not _is_mapped(value):
            problems += (f"{type(value).__name__}.{x}" for x in _untrue(_hints(type(value)), vars(value)))
    return problems


def _is_mapped(tree):
    """Under `jax.vmap` a pytree lacks the axis that is mapped over."""
    return any(type(x).__name__ == "BatchTracer" for x in jax.tree.leaves(tree))


def _mismatches(name, hint, value):
    if typing.get_origin(hint) is tuple and isinstance(value, tuple):
        for own_hint, own in zip(typing.get_args(hint), value, strict=False):
            yield from _mismatches(name, own_hint, own)
    elif (shapes := _shapes_in(hint)) and isinstance(value, jax.Array | np.ndarray):
        described = jax.ShapeDtypeStruct(value.shape, value.dtype)  # So that NumPy's arrays count too.
        if not any(isinstance(described, x.dtype[typing.Any, x.dim_str]) for x in shapes):
            yield f"{name} is {value.dtype}{list(value.shape)}, not {shapes[0].dtype.__name__}[{shapes[0].dim_str}]"


def _shapes_in(hint):
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, type(int | str)) else [hint]
    return [x for x in options if inspect.isclass(x) and issubclass(x, jaxtyping.AbstractArray)]


@functools.cache
def _hints(annotated):
    hints = inspect.get_annotations(annotated)
    return {name: hint for name, hint in hints.items() if not isinstance(hint, str)}


def _annotated_functions(more):
    """By its code, the name and annotations of each function and method of the library that has shapes or pytrees."""
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxrl_llm.")]
    values = [*more, *(x for module in modules for x in vars(module).values())]
    values += [x for owner in values if inspect.isclass(owner) and _is_ours(owner) for x in vars(owner).values()]
    functions = (x.function if isinstance(x, Part) else x.fget if isinstance(x, property) else x for x in values)
    functions = [inspect.unwrap(x) for x in functions if inspect.isfunction(x) and (_is_ours(x) or x in more)]
    return {
        x.__code__: (f"{x.__module__}.{x.__qualname__}", _hints(x))
        for x in functions
        if any(word in str(_hints(x)) for word in ("jaxtyping", "jaxrl_llm.types"))
        and not inspect.isgeneratorfunction(x)
        and x.__name__ != "__init__"  # JAX builds pytrees round anything.
    }


def _is_ours(value):
    return value.__module__.startswith("jaxrl_llm")
