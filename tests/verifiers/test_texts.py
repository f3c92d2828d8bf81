"""The verifiers that only read text, on values worked out from their formulas."""

import json
import math
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jaxrl_llm import UserError
from jaxrl_llm import verifiers as v
from jaxrl_llm.verifiers.constraints import CHECKS


def reward(found):
    return found["reward"] if isinstance(found, dict) else found


def thought(text, tag="answer"):
    return f"<think>hm</think><{tag}>{text}</{tag}>"


def calls(*pairs):
    return thought("\n".join(json.dumps({"name": name, "parameters": x}) for name, x in pairs), "tool_call")


def edits(*triples):
    blocks = (
        f"```python\n### {path}\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```\n"
        for path, old, new in triples
    )
    return thought("".join(blocks), "solution")


CITIES, WEATHER = ["Rome", "Oslo", "A or B"], ("weather", {"city": "Oslo", "days": 2})
FILES, FIXED = {"a.py": "x = 1\ny = 2\n", "b.py": "z = 3\n"}, {"a.py": "x = 5\ny = 2\n"}
BOX, FAR = [0, 0, 10, 10], [20, 20, 30, 30]
CASES = [
    (v.multiple_choice, ("A is wrong. The answer is (B).", "B"), 1),
    (v.multiple_choice, (r"\boxed{\text{b}}", "B"), 1),
    (v.multiple_choice, ("Answer: **B**. A city in Norway.", 1, CITIES), 1),
    (v.multiple_choice, ("Answer: oslo", "Oslo", json.dumps(CITIES)), 1),
    (v.multiple_choice, ("Answer: C. A or B", "C", CITIES), 1),
    (v.multiple_choice, ("Answer: B or C", "B"), 0),
    (v.multiple_choice, ("Answer: B, C", "B"), 0),
    (v.multiple_choice, ("Answer: (B) (C)", "B"), 0),
    (v.multiple_choice, ("A city, I think", "A"), 0),
    (v.multiple_choice, ("<think>Answer: B", "B"), 0),
    (v.multiple_choice, ("B", "Paris", CITIES), None),
    (v.format, ("<think>three threes</think>9",), 1),
    (v.format, ("three threes</think>9", "Assistant: <think>\n"), 1),
    (v.format, ("three threes 9", "<think>"), 0),
    (v.format, ("three threes</think>9",), 0),
    (v.format, ("<think> </think>9",), 0),
    (v.format, ("<think>a</think>",), 0),
    (v.format, ("<think>a</think><think>b</think>9",), 0),
    (v.format, (thought("9") + "\n",), 1, dict(tags="think,answer")),
    (v.format, (thought("9") + "or 8",), 0, dict(tags=["think", "answer"])),
    (v.thinks, ("...\n</think>9",), 0),
    (v.thinks, ("hm</think>9",), 1),
    (v.degenerate, ("so " + "it is " * 10,), 1),
    (v.degenerate, ("so " + "it is " * 9,), 0),
    (v.degenerate, ("a" * 120,), 1),
    (v.qa, (thought("The Red car!"), ["bus", "red car"]), 1),
    (v.qa, (thought("red car") + "<answer>bus</answer>", "red car"), 0),
    (v.qa, ("the red car", {"text": ["red bus"]}), 0.5, dict(metric="f1")),
    (v.qa, ("Rome or Oslo", {"target": ["Oslo"]}), 1, dict(metric="substring")),
    (v.qa, ("", "The The"), 0),
    (v.qa, ("", []), None),
    (v.answer_f1, (thought("Rome; rome; Bern"), [["Rome", "Roma"], "Oslo", "Kyiv"]), 1 - 0.4 * (1 - 0.4)),
    (v.answer_f1, (thought('["Rome", "Roma"]'), [["Rome", "Roma"]]), 1 - 0.4 / 3),
    (v.answer_f1, (thought("Bern"), ["Rome"]), 0.1),
    (v.answer_f1, ("Rome", ["Rome"]), 0),
    (v.tool_calls, (calls(WEATHER), calls(WEATHER)), 4),
    (v.tool_calls, (calls(("weather", {"city": "Oslo", "days": 3})), calls(WEATHER)), 2.5),
    (
        v.tool_calls,
        (calls(WEATHER, WEATHER), [{"function": {"name": "weather", "arguments": json.dumps(WEATHER[1])}}]),
        3.25,
    ),
    (v.tool_calls, (thought("{oops", "tool_call"), calls(WEATHER)), -2),
    (v.tool_calls, (thought("Hello", "response"), "<response>Hi</response>"), 1),
    (v.tool_calls, (calls(WEATHER), "<response>Hi</response>"), 0),
    (v.patch, (edits(("a.py", "x = 1", "x = 5")), FILES, FIXED), 1),
    (v.patch, (edits(("a.py", "x = 1", "x = 5"), ("b.py", "z = 3", "z = 4")), FILES, FIXED), 0.5),
    (v.patch, (edits(("a.py", "x = 1", "x = 6")), FILES, FIXED), 35 / 36),
    (v.patch, (edits(("a.py", "= 1", "= 5")), FILES, FIXED), -1),
    (v.patch, (edits(("a.py", "x = 1", "x = 1")), FILES, FIXED), -1),
    (v.patch, (edits(("a.py", "x = 1", "x = 5")).replace("hm", ""), FILES, FIXED), -1),
    (v.translation, (thought("the cat sat on it", "translate"), "the cat sat on it"), 2),
    (v.translation, (thought("the cat sat on", "translate"), "the cat sat on it"), 1 + math.exp(1 - 5 / 4)),
    (v.translation, (thought(" ", "translate"), "cat"), -1),
    (v.translation, ("cat", "cat"), -3),
    (v.reason_rank, (thought("[2] > [1] > [3]"), [2, 1, 3], [2]), 1.3),
    (v.reason_rank, (thought("[1] > [2] > [3]"), "[2] > [1] > [3]", [2]), 1 / math.log2(3) + 0.2 + 0.1 * 2 / 3),
    (v.reason_rank, (thought("[2] > [2] > [4]"), [2, 1, 3], [2]), 0),
    (v.reason_rank, ("[2] > [1] > [3]", [2, 1, 3], [2]), -1),
    (v.group_rank, (thought('{"[1]": 2, "[2]": 6}'), [2, 6]), 0.8),
    (
        v.group_rank,
        (thought("[6, 2]"), [2, 6]),
        0.2 + 0.25 * ((2 + 6 / math.log2(3)) / (6 + 2 / math.log2(3)) + 0.5) + 0.1 * (1 - math.log(3) / 2),
    ),
    (v.group_rank, (thought("[6, 11]"), [2, 6]), 0),
    (v.boxes, (thought("[0, 0, 10, 8]"), BOX), 0.8),
    (v.boxes, (thought("[0, 0, 10, 4]"), BOX), 0),
    (v.boxes, (thought(f"{BOX} {BOX} [10, 10, 0, 0]"), BOX), 1 / 3),
    (v.boxes, (json.dumps([{"bbox_2d": FAR}]), [BOX, FAR]), 0.5 * 0.5 + 0.5 * 0.75, dict(completeness=0.5)),
    (v.boxes, ("none", BOX), 0.5, dict(completeness=1)),
    (v.boxes, ("[0, 0, 10, 9]", BOX, SimpleNamespace(global_step=9, max_steps=100)), 0.9, dict(threshold=None)),
    (v.boxes, ("[0, 0, 10, 9]", BOX, SimpleNamespace(global_step=10, max_steps=100)), 0, dict(threshold=None)),
    (v.point, ("(10, 0)", BOX), 1),
    (v.point, ("(25, 25) or (5, 5)", BOX), 0),
    (v.point, ("somewhere", BOX), 0),
    (v.point, ("(15.4, 10)", FAR, None, 2), 1),
    (v.point, (thought("[{'action': 'click', 'coordinate': [5, 5]}]"), BOX, "click"), 3),
    (v.point, (thought("[{'action': 'scroll', 'coordinate': [5, 5]}]"), BOX, "click"), 1),
    (v.point, ('{"action": "scroll"}', None, "scroll"), 2),
    (v.time_span, ("from 1:00 to 1:30", [75, 120]), 0.25),
    (v.time_span, ("10-20 or 75-120", [75, 120]), 0),
    (v.time_span, ("1 to 2", "2 to 1"), None),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_known_values(case):
    verifier, arguments, expected, *settings = case
    found = reward(verifier(*arguments, **dict(*settings)))
    assert found is None if expected is None else found == pytest.approx(expected, abs=1e-5)


def test_only_a_wholly_right_response_counts_as_correct():
    assert [v.tool_calls(calls(x), calls(WEATHER))["correct"] for x in (WEATHER, ("weather", {"city": "Oslo"}))] == [
        1,
        0,
    ]
    assert v.qa("red car", "red bus", metric="f1")["correct"] == 0


@pytest.mark.slow
def test_any_text_gets_a_finite_reward():
    """Scraps of right answers, and long runs of what opens a bracket."""
    rng, scraps = random.Random(0), [case[1][0] for case in CASES]
    texts = [
        "".join(x[rng.randrange(len(x) + 1) :][: rng.randrange(40)] for x in rng.sample(scraps, 6)) for _ in range(60)
    ]
    texts += [run * 20_000 for run in ("[", "{", "(", "9", " ", "<answer>", "\\boxed{", "```\n", "1,", "answer ")]
    for verifier, arguments, _, *settings in (*CASES, (v.math, ("", "7"), 0)):
        for text in texts:
            for shown in (text, thought(text), thought(text, "tool_call")):
                found = reward(verifier(shown, *arguments[1:], **dict(*settings)))
                assert found is None or math.isfinite(found)


INSTRUCTIONS = [
    ("keywords:existence", dict(keywords=["cat"]), "A Cat.", "A catalogue."),
    ("keywords:forbidden_words", dict(forbidden_words=["cat"]), "A catalogue.", "A cat."),
    ("keywords:frequency", dict(keyword="a", frequency=2, relation="at least"), "a b A", "a ba"),
    ("keywords:letter_frequency", dict(letter="a", let_frequency=2, let_relation="less than"), "ab", "abA"),
    ("length_constraints:number_words", dict(num_words=2, relation="at most"), "a b", "a b c"),
    ("length_constraints:number_sentences", dict(num_sentences=2, relation="exactly"), "It is 3.5. So!", "A. . ."),
    ("length_constraints:number_paragraphs", dict(num_paragraphs=2), "a\n***\nb", "a\n***\n"),
    (
        "length_constraints:nth_paragraph_first_word",
        dict(num_paragraphs=2, nth_paragraph=2, first_word="so"),
        "a\n\nSo, b",
        "so\n\nb",
    ),
    ("detectable_content:number_placeholders", dict(num_placeholders=2), "[a] [b]", "[a] []"),
    ("detectable_content:postscript", dict(postscript_marker="P.S."), "a\nP.S. b", "a"),
    ("detectable_format:number_bullet_lists", dict(num_bullets=2), "* a\n - b", "* a\n**b**"),
    ("detectable_format:constrained_response", {}, "My answer is no.", "My answer is no. My answer is yes."),
    ("detectable_format:number_highlighted_sections", dict(num_highlights=2), "*a* **b**", "*a* **"),
    ("detectable_format:multiple_sections", dict(section_spliter="Part", num_sections=2), "Part 1 a Part 2", "Part 1"),
    ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', "{a}"),
    ("detectable_format:title", {}, "<<A>> b", "<< >>"),
    ("combination:two_responses", {}, "a ****** b", "a ****** a"),
    ("combination:repeat_prompt", dict(prompt_to_repeat="Why?"), "why? So.", "So. Why?"),
    ("startend:end_checker", dict(end_phrase="Bye."), "So. Bye.", "Bye. So."),
    ("startend:quotation", {}, '"a"', '"a" b'),
    ("change_case:capital_word_frequency", dict(capital_frequency=2, capital_relation="at least"), "AB CD", "AB Cd"),
    ("change_case:english_capital", {}, "AB 1", "Ab"),
    ("change_case:english_lowercase", {}, "ab 1", "Ab"),
    ("punctuation:no_comma", dict(unused=None), "a b", "a, b"),
]


def test_each_instruction_is_kept_broken_and_not_kept_by_silence():
    assert [case[0] for case in INSTRUCTIONS] == list(CHECKS)
    for name, arguments, kept, broken in INSTRUCTIONS:
        assert [reward(v.instructions(text, [name], [arguments])) for text in (kept, broken, "")] == [1, 0, 0], name
    both = ["punctuation:no_comma", "startend:quotation"]
    assert v.instructions("a", both, partial=True) == {"reward": 0.5, "correct": 0}
    assert v.instructions("a", ["language:response_language"]) is None
    with pytest.raises(UserError, match="wrong arguments"):
        v.instructions("a", ["keywords:existence"])


def test_verifiers_and_workers_start_without_jax():
    code = "import sys, jaxrl_llm.verifiers.batched, jaxrl_llm.workers; assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
