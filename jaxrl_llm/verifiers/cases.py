"""Test cases of inputs and outputs, as APPS, TACO and LiveCodeBench publish them."""

import base64
import io
import json
import pickle
import zlib
from typing import Any, NoReturn

from jaxrl_llm.verifiers.answers import structured

# What LeetCode's problems may use without importing it.
_USUAL_IMPORTS = "".join(
    f"import {module}\nfrom {module} import *\n"
    for module in ("bisect", "collections", "functools", "heapq", "itertools", "math", "typing", "builtins")
)
# APPS wraps most of a function's results in a list, and JSON has neither tuples nor keys that are numbers.
_CALLING = """
import json, math, solution

def same(found, expected):
    if isinstance(found, list | tuple) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(same, found, expected))
    if isinstance(found, dict) and isinstance(expected, dict):
        found = {{str(key): value for key, value in found.items()}}
        return found.keys() == expected.keys() and all(same(found[key], expected[key]) for key in found)
    if isinstance(found, int | float) and isinstance(expected, float):
        return math.isclose(found, expected, rel_tol=1e-6, abs_tol=1e-6)
    return found == expected

for arguments, accepted in json.loads({cases!r}):
    owner = solution if hasattr(solution, {function!r}) else solution.Solution()
    result = getattr(owner, {function!r})(*arguments)
    assert any(same(result, expected) for expected in accepted)
"""
_LARGEST_TESTS = 2**28


class UnknownFormat(Exception):
    """The message says what is wrong with the tests."""


def read_cases(tests: Any, private_tests: Any = None, metadata: Any = None) -> tuple[str, list[tuple[Any, Any]]]:
    """The function to call, or "" for a program that reads its input; and the cases.

    A program's case is two texts. A function's is its arguments, and the results that are accepted.
    """
    tests = structured(tests)
    try:
        if isinstance(tests, dict):
            return _of_apps(tests)
        return _of_list([*(tests or ()), *_unpacked(private_tests)], structured(metadata))
    except (KeyError, TypeError, ValueError, AttributeError, EOFError, zlib.error, pickle.UnpicklingError) as error:
        raise UnknownFormat('expected a list like [{"input": "1 2", "output": "3"}]') from error


def calling(function: str, cases: list[tuple[Any, Any]]) -> str:
    """Python tests that call the solution's function, or the method of its class `Solution`, on each case."""
    return _CALLING.format(function=function, cases=json.dumps(cases))


def with_usual_imports(program: str) -> str:
    return program if "from __future__" in program else _USUAL_IMPORTS + program


def _of_apps(tests: dict[str, Any]) -> tuple[str, list[tuple[Any, Any]]]:
    pairs = list(zip(tests["inputs"], tests["outputs"], strict=True))
    if not tests.get("fn_name"):
        return "", [(_text(given), _text(expected)) for given, expected in pairs]
    if not all(isinstance(given, list) for given, _ in pairs):
        raise UnknownFormat("a function's arguments are not a list")
    return tests["fn_name"], [(given, [x, *x] if isinstance(x, list) and len(x) == 1 else [x]) for given, x in pairs]


def _of_list(tests: list[dict[str, Any]], metadata: Any) -> tuple[str, list[tuple[Any, Any]]]:
    kinds = {case.get("testtype") or "stdin" for case in tests}
    if kinds <= {"stdin"}:
        return "", [(_text(case["input"]), _text(case["output"])) for case in tests]
    if kinds != {"functional"}:
        raise UnknownFormat(f"their testtype is {sorted(kinds)}")
    if not (isinstance(metadata, dict) and metadata.get("func_name")):
        raise UnknownFormat("they call a function, but the column `metadata` has no func_name")
    calls = [([json.loads(x) for x in case["input"].splitlines()], [json.loads(case["output"])]) for case in tests]
    return metadata["func_name"], calls


def _text(value: Any) -> str:
    """From text, a number, or a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnknownFormat("an input or an output is neither text nor a list of lines")
    return "\n".join(map(str, lines)) + "\n" * isinstance(value, list)


def _unpacked(tests: Any) -> list[Any]:
    """LiveCodeBench's private tests are JSON, which may be pickled, compressed and written in Base64."""
    tests = structured(tests)
    if not (isinstance(tests, str) and tests):
        return list(tests or ())
    pickled = zlib.decompressobj().decompress(base64.b64decode(tests), _LARGEST_TESTS)
    return json.loads(_TextUnpickler(io.BytesIO(pickled)).load())


class _TextUnpickler(pickle.Unpickler):
    """It can name no class or function, so a data set cannot run code through it."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name}")
