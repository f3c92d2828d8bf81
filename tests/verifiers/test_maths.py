import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxrl_llm import verifiers
from jaxrl_llm.data.examples import answer_and_columns


def check(completion, gold, **settings):
    return verifiers.math(completion, gold, timeout_s=2, **settings)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("completion", "gold", "reward"),
    [
        ("So she has 3 + 4 = 7 apples.", "7", 1),
        ("So she has 3 + 4 = 7 apples.", 4, 0),
        ("That leaves 3/4", "4", 0),
        ("That leaves 3/4", "0.75", 1),
        ("#### 1,200\n", "1200", 1),
        ("Answer: **46**", "46", 1),
        ("The answer is 84, counting 2 shelves.", "84", 1),
        ("The answer is 6 million.", "6", 0),
        ("The answer is 3 or 4.", "3", 0),
        (r"\boxed{\$12,500}", "12500", 1),
        (r"\boxed{-8}", "8", 0),
        (r"\boxed{20}, no: \boxed{24} in 3 steps", "24", 1),
        (r"<think>\boxed{42}</think> 48", "42", 0),
        (r"\boxed{\frac{2}{9}}", r"\frac{2}{7}", 0),
        (r"\boxed{-\sqrt{3}+5}", r"5-\sqrt{3}", 1),
        (r"\boxed{5}", r"5-\sqrt{3}", 0),
        (r"\boxed{2^{-60}}", "2^{-61}", 0),
        (r"\boxed{\frac{7}{", "7", 0),
        (r"\boxed{len('abc')}", "3", 0),
        ("<think>The answer is 3", "3", 0),
        (r"<answer>\frac{1}{2}</answer> 7", "0.5", 1),
        (r"\boxed{18 \text{ kg}}", "18 cm", 0),
        (r"\boxed{18 \text{ centimetres}}", r"18\mbox{ cm}", 1),
        (r"\boxed{2\sqrt{2}\text{ inches}}", r"\sqrt8", 1),
        (r"\boxed{1.5 \text{ million}}", "1,500,000", 1),
        (r"\boxed{2 k}", "2", 0),
        (r"\boxed{5 \text{ or six}}", "5", 0),
        (r"\boxed{3 1/4}", "13/4", 1),
        (r"\boxed{0.333333}", r"\frac13", 0),
        (r"\boxed{0.1\overline{6}}", "1/6", 1),
        (r"\boxed{35\%}", "0.35", 1),
        (r"\boxed{\{5, 2\}}", r"\{2, 5\}", 1),
        (r"\boxed{(3, 4)}", "(3,4]", 0),
        (r"\boxed{(9,36) \cup (0,9)}", r"(0,9) \cup (9,36)", 1),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        (r"\boxed{52}", "52_8", 1),
        (r"\boxed{52_9}", "52_8", 0),
        (r"\boxed{East}", r"\text{east}", 1),
        (r"\boxed{seat}", r"\text{east}", 0),
        (r"\boxed{C}", r"\text{(C)}", 1),
        (r"\boxed{1/0}", "0", 0),
        ("So 4.", r"Two and two are $\boxed{4}$.", 1),
        ("1200", "\uff11\u00a0200", 1),
        ("", "0", 0),
        (r"\boxed{3}", "", None),
        (r"\boxed{3}", None, None),
        (r"\boxed{3}", r"\frac{", None),
    ],
)
def test_known_cases(completion, gold, reward):
    assert check(completion, gold) == reward


def test_whether_a_bare_number_matches_a_percentage_is_a_setting():
    assert [check("35", r"35\%", strict_percent=is_strict) for is_strict in (False, True)] == [1, 0]


def test_an_answer_that_hangs_scores_zero_and_the_next_is_checked_from_any_thread():
    answers = [r"\boxed{\sqrt{36}}", r"\boxed{9^{9^{9}}}", r"\boxed{\sqrt{36}}"]
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(lambda answer: check(answer, "6"), answers)) == [1, 0, 1]


@pytest.mark.slow
def test_every_hard_case(shared_data):
    rows = rows_of(shared_data / "math_cases.jsonl")
    assert [row["why"] for row in rows if check(row["completion"], row["answer"]) != row["reward"]] == []


def test_gsm8k_solutions_match_their_own_answers_and_not_the_next_number(shared_data):
    for row in rows_of(shared_data / "gsm8k" / "test.jsonl"):
        gold = answer_and_columns(row)[0]
        assert (check(row["answer"], gold), check(row["answer"], int(gold) + 1)) == (1, 0)


def test_gsm8k_labels(shared_data):
    agreements = [
        check(sample["solution"], row["ground_truth"].rpartition("A:")[2]) == sample["is_correct"]
        for row in rows_of(shared_data / "gsm8k" / "labelled_solutions.jsonl")
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    assert sum(agreements) >= 0.995 * len(agreements) > 2000


def test_math_500_solutions_match_their_own_answers_and_not_their_neighbours(shared_data):
    golds = [row["answer"] for row in rows_of(shared_data / "math500" / "test.jsonl")]
    solutions = [gold.rpartition("The answer is:")[0] for gold in golds]
    assert sum(map(check, solutions, golds)) >= 495
    assert sum(map(check, solutions, golds[1:] + golds[:1])) <= 5
