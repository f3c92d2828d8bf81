"""Right programs pass, and wrong ones fail, in each form that data sets give their tests in."""

import base64
import json
import pickle
import zlib

import pytest

from jaxrl_llm import verifiers

pytestmark = pytest.mark.usefixtures("bubblewrap")

PRIVATE = base64.b64encode(zlib.compress(pickle.dumps(json.dumps([{"input": "9", "output": "27"}])))).decode()
METHOD = "class Solution:\n    def scale(self, xs: List[int], by):\n        return [x * by * {} // 3 for x in xs]"


@pytest.mark.parametrize(
    ("program", "columns"),
    [
        (
            "n = int(input())\nif n < 0:\n    print({})\n    quit()\nprint(0)",
            dict(tests=[{"input": "-1", "output": "3"}]),
        ),
        ("print(1, {})\nprint(2)", dict(tests=[{"input": "", "output": "1 3  \r\n2 \r\n\r\n"}])),
        ("input()\nprint(int(input()) * {})", dict(tests={"inputs": [["1", "5"]], "outputs": [["15"]]})),
        ("def scale(n):\n    return n * {}", dict(tests='{"fn_name": "scale", "inputs": [[2]], "outputs": [[6]]}')),
        ("def pair(n):\n    return (n, {})", dict(tests={"fn_name": "pair", "inputs": [[2]], "outputs": [[[2, 3]]]})),
        (
            METHOD,
            dict(
                tests='[{"input": "[3, 6]\\n2", "output": "[6, 12]", "testtype": "functional"}]',
                metadata='{"func_name": "scale"}',
            ),
        ),
        ("print(int(input()) * {})", dict(tests='[{"input": "0", "output": "0"}]', private_test_cases=PRIVATE)),
    ],
    ids=["quit", "spaces", "lines", "fn_name", "tuple", "functional", "private"],
)
def test_inputs_and_outputs(program, columns):
    assert [verifiers.stdio(f"```python\n{program.format(n)}\n```", **columns) for n in (3, 4)] == [1, 0]


def test_mbpps_setup_runs_after_the_solution_and_before_the_tests():
    program = "class Box:\n    size = {}\ndef size_of(box):\n    return box.size"
    columns = dict(
        tests=["assert size_of(box) == math.floor(3.5)"], test_setup_code="box = Box()", test_imports=["import math"]
    )
    assert [verifiers.code(program.format(n), **columns) for n in (3, 4)] == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        [{"input": "1", "output": "1", "testtype": "interactive"}],
        [{"input": "1", "output": "1", "testtype": "functional"}],
        {"inputs": [{"a": 1}], "outputs": ["1"]},
        "see the attachment",
    ],
)
def test_a_format_that_cannot_be_run_is_unscored(tests, caplog):
    assert verifiers.stdio("print(1)", tests) is None
    assert "unscored" in caplog.text


def test_packed_tests_can_name_no_function():
    packed = base64.b64encode(zlib.compress(pickle.dumps(len))).decode()
    assert verifiers.stdio("print(1)", [{"input": "", "output": "1"}], packed) is None
