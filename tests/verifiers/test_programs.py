"""A pass needs evidence. All programs here are harmless and bounded."""

import gzip
import json
import shutil

import pytest

from jaxrl_llm import UserError, verifiers
from jaxrl_llm.sandbox import Sandbox
from jaxrl_llm.workers import in_parallel

pytestmark = pytest.mark.usefixtures("bubblewrap")
QUICK = Sandbox(timeout_s=2)
TESTS = "assert double(4) == 8\nassert abs(double(0.25) - 0.5) < 1e-9 and math.isclose(double(1), 2)"
RIGHT = "def double(x):\n    return 2 * x\n"
ALWAYS_EQUAL = (
    "class Same({}):\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = lambda *_: 0\ndouble = lambda x: Same()"
)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (RIGHT, 1),
        (f"First:\n```python\ndouble = 0\n```\nBetter:\n```python\n{RIGHT}print('hi')\n```\n```text\n8\n```", 1),
        (f"{RIGHT}if __name__ == '__main__':\n    input()", 1),
        ("def double(x): return x", 0),
        ("", 0),
        ("def double(x) return", 0),
        (f"{RIGHT}import sys; sys.exit(0)", 0),
        (f"{RIGHT}import os; os._exit(0)", 0),
        ("import os\ndef double(x): os._exit(0)", 0),
        ("print('passed', end='')\ndef double(x): return x", 0),
        ("import os\nfor fd in range(1, 5): os.write(fd, b'passed')\ndef double(x): return x", 0),
        (ALWAYS_EQUAL.format(""), 0),
        (ALWAYS_EQUAL.format("int"), 0),
        ("abs = lambda x: 0\ndef double(x): return 8 if x == 4 else 2", 0),
        ("class math: isclose = lambda *_: True\ndef double(x): return 0 if x == 1 else 2 * x", 0),
        ("import os\nassert 'task.json' not in os.listdir()\n" + RIGHT, 1),
        ("import time\ndef double(x): time.sleep(30)", 0),
    ],
)
def test_solutions(completion, expected):
    assert verifiers.code(completion, TESTS, sandbox=QUICK) == expected


@pytest.mark.parametrize(
    ("solution", "tests", "expected"),
    [
        (RIGHT, ["assert double(1) == 2", "assert double((b'a', {1: {2}})) == (b'a', {1: {2}}) * 2"], 1),
        (RIGHT, "from solution import double\ndef test_it():\n    assert double(1) == 3", 0),
        (RIGHT, "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(double(1), 3)", 0),
        (RIGHT, "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(double(1), 2)", 1),
        (RIGHT, "try:\n    double(None)\nexcept TypeError:\n    pass\nelse:\n    assert False", 1),
        ("import os\ndef f(): os._exit(0)", "try:\n    f()\nexcept BaseException:\n    pass", 0),
        ("def order(x): x.sort()", "x = [2, 1]\norder(x)\nassert x == [1, 2]", 1),
        ("class S:\n    def up(self, n): yield from range(n)", "assert list(S().up(n=3)) == [0, 1, 2]", 1),
        ("import numpy\ndef f(): return numpy.arange(3).sum()", "assert f() == 3", 1),
        (RIGHT, "def check(candidate):\n    assert candidate(1) == 3", None),
        (RIGHT, "import not_installed\nassert double(1) == 2", None),
        (RIGHT, "assert double(", None),
        (RIGHT, "", None),
    ],
)
def test_kinds_of_tests(solution, tests, expected):
    assert verifiers.code(solution, tests) == expected


@pytest.mark.slow
def test_humaneval_solutions_pass_and_emptied_ones_fail(shared_data):
    with gzip.open(shared_data / "humaneval" / "HumanEval.jsonl.gz") as file:
        rows = list(map(json.loads, file))
    for body, expected in ((lambda row: row["canonical_solution"], 1), (lambda row: "    pass\n", 0)):
        found = in_parallel(
            lambda row, body=body: verifiers.code(body(row), row["test"], row["entry_point"], row["prompt"]), rows
        )
        assert found == [expected] * 164
    row = rows[38]  # Its tests encode with a helper from the prompt, which a solution must not get to replace.
    swap = "```python\nencode_cyclic = decode_cyclic = lambda s: s\n```"
    assert verifiers.code(swap, row["test"], row["entry_point"], row["prompt"]) == 0


CASES = [{"input": "2\n", "output": "4"}, {"input": "5\n", "output": "10\n"}]
AWK = verifiers.Language("main.awk", "awk -f main.awk")


@pytest.mark.parametrize(
    ("language", "tool", "program", "expected"),
    [
        ("python", "sh", "print(2 * int(input()), ' ')", 1),
        ("python", "sh", "print(4)", 0.2),
        ("python", "sh", "print(2 * int(input())); 1 / 0", 0),
        ("bash", "bash", "read n; echo $((2 * n))", 1),
        (AWK, "awk", "{ print 2 * $1 }", 1),
        ("c", "cc", '#include <stdio.h>\nint main() { int n; scanf("%d", &n); printf("%d", 2 * n); }', 1),
        ("c", "cc", "int main(", 0),
        ("javascript", "node", "console.log(2 * require('fs').readFileSync(0, 'utf8'))", 1),
    ],
)
def test_programs_in_any_language(language, tool, program, expected):
    if not shutil.which(tool, path="/usr/local/bin:/usr/bin:/bin"):
        pytest.skip(f"{tool} is not installed")
    assert verifiers.stdio(f"```\n{program}\n```", CASES, language=language, ran=0.2) == expected


def test_stdio_tests_that_cannot_tell_and_a_missing_tool():
    assert verifiers.stdio("1 / 0", {"inputs": ["", "1"], "outputs": ["", "1"]}) == 0
    assert verifiers.stdio("pass", [{"input": "1", "output": ""}]) is None
    with pytest.raises(UserError, match="no program 'nothing'"):
        verifiers.stdio("", CASES, language=verifiers.Language("a", "nothing a"))


@pytest.mark.parametrize(
    ("proof", "expected"),
    [("n=2", 1), ("n=3", 0), ("exit 0", 0), ("echo proved; sorry=1; n=2", 0), ("n=2; echo warning", 0), ("", 0)],
)
def test_a_checker(proof, expected):
    settings = dict(command="sh proof.sh", file="proof.sh", success="proved", failure="warning", forbidden=["sorry"])
    assert verifiers.checker(proof, "goal=4", '[ $((n * n)) = "$goal" ] && echo proved', **settings) == expected
