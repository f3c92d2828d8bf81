"""Hyperparameters that reach a compiled program as arguments, so that other values need no other program."""

import contextvars
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

_MOST = 64
_tokens = itertools.count()
# Part of the key of JAX's caches. So a user's jitted function is traced anew for each program, and keeps no argument of
# an earlier one.
_program = jax.make_user_context(default_value=None)
_lifting = contextvars.ContextVar[tuple[Array, list[float]] | None]("lifting", default=None)


def lifted(number: float) -> Any:
    """The number itself; or while a `LiftingJit` is traced, a float32 argument of that program which will hold it."""
    if (lifting := _lifting.get()) is None or not isinstance(number, int | float):
        return number
    arguments, numbers = lifting
    if len(numbers) == _MOST:
        return number
    numbers.append(number)
    return arguments[len(numbers) - 1]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Numbers:
    values: tuple[float, ...]


class LiftingJit:
    """Like `jax.jit`, but no number that passes through `lifted` is written into the program.

    So runs that differ only in such numbers find each other's program in the persistent compilation cache.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        @functools.wraps(function)
        def program(*inputs: Any, constants: Array) -> tuple[Any, _Numbers]:
            numbers: list[float] = []
            before = _lifting.set((constants, numbers))
            try:
                with _program(next(_tokens)):
                    return function(*inputs), _Numbers(tuple(numbers))
            finally:
                _lifting.reset(before)

        del program.__wrapped__  # JAX would read the signature from it.
        self._jitted = jax.jit(program, **options)

    def __call__(self, *inputs: Any) -> Any:
        _, numbers = self.trace(*inputs).out_info
        constants = np.zeros(_MOST, np.float32)
        constants[: len(numbers.values)] = numbers.values
        return self._jitted(*inputs, constants=constants)[0]

    def trace(self, *inputs: Any) -> jax.stages.Traced:
        """The program as a call runs it. The function's result is the first of its two outputs."""
        return self._jitted.trace(*inputs, constants=np.zeros(_MOST, np.float32))
