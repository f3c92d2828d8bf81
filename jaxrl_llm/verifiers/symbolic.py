"""Compares two formulas with math-verify. It runs in a worker process, which the parent times."""

import contextlib
import logging
import resource
from collections.abc import Callable
from typing import Any

_MEMORY_BYTES = 2 * 2**30


def comparer() -> Callable[[tuple[str, str]], float | None]:
    import math_verify
    import sympy

    def parse(text: str) -> list:
        return math_verify.parse(
            f"\\boxed{{{text}}}", [math_verify.LatexExtractionConfig()], "no_fallback", "first_match", None
        )

    def without_floats(value: Any) -> Any:
        floats = value.atoms(sympy.Float) if hasattr(value, "atoms") else ()
        return value.xreplace({x: sympy.Rational(str(x)) for x in floats}) if floats else value

    def compare(said: str, gold: str) -> float | None:
        expected = parse(gold)
        if not expected:
            return None
        found = parse(said) if said else []
        if found and all(getattr(value, "is_number", False) for value in (found[0], expected[0])):
            # math-verify's absolute tolerance would take 2^-60 for 2^-61, and 0.333333 for 1/3.
            with contextlib.suppress(AttributeError, TypeError):
                first, second = (
                    sympy.nsimplify(x.doit(), rational=True) if x.is_Float else x.doit()
                    for x in (found[0], expected[0])
                )
                if first.is_Rational and second.is_Rational:
                    return float(first == second)
                if first.is_finite and second.is_finite:
                    digits = 6 if first.has(sympy.Float) or found[0].is_Float or expected[0].is_Float else 40
                    if abs(sympy.N(first, 60) - sympy.N(second, 60)) > abs(sympy.N(second)) / 10**digits + 1e-100:
                        return 0.0
        else:  # Within a tuple, an interval or a matrix, a decimal is as exact as a fraction.
            expected, found = ([without_floats(value) for value in side] for side in (expected, found))
        return float(math_verify.verify(expected, found, timeout_seconds=None, allow_set_relation_comp=True))

    def bounded(pair: tuple[str, str]) -> float | None:
        try:
            return compare(*pair)
        except (MemoryError, RecursionError, ArithmeticError, ValueError):
            return 0.0

    logging.disable()
    compare("x + 1", "1 + x")  # The first comparison is slow, and should not count against a time limit.
    with contextlib.suppress(ValueError, OSError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    return bounded
