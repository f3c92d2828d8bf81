import collections
import re

import pytest

from jaxrl_llm import envs, rewards
from jaxrl_llm.data import with_responses
from jaxrl_llm.envs.countdowns import solves_countdown
from jaxrl_llm.envs.knights_puzzles import solves_knights_and_knaves
from jaxrl_llm.envs.sat_puzzles import solves_sat
from jaxrl_llm.envs.sudokus import solves_sudoku
from jaxrl_llm.rewards import Completion

NAMES = ["arithmetic", "countdown", "knights_and_knaves", "sat", "sudoku"]


def scores(task, examples, texts):
    return task.reward.of_text([rewards.Completion(*pair) for pair in zip(examples, texts, strict=True)])["reward"]


@pytest.mark.parametrize("difficulty", [1, 4])
@pytest.mark.parametrize("name", NAMES)
def test_own_solutions_pass_and_no_fixed_answer_pays(name, difficulty):
    task = envs.task(name, difficulty)
    examples = task.examples(60, seed=3)
    solutions = [with_responses(example).responses[0].content for example in examples]
    assert scores(task, examples, solutions).tolist() == [1] * 60
    for text in ("", *solutions[:3]):
        assert scores(task, examples, [text] * 60).mean() < 0.45
    assert examples == task.examples(60, seed=3) != task.examples(60, seed=4)
    assert not {x.prompt for x in task.examples(60, held_out=True)} & {x.prompt for x in task.examples(300)}


@pytest.mark.parametrize("name", NAMES)
def test_difficulty_makes_problems_larger(name):
    easy, hard = (sum(len(x.prompt) for x in envs.task(name, level).examples(40)) for level in (1, 5))
    assert hard > easy


def test_options_give_nothing_away():
    task = envs.task("arithmetic_choices")
    examples = task.examples(400)
    assert scores(task, examples, [f"Answer: {x.answer}" for x in examples]).all()
    ranks = collections.Counter(
        sorted(x.columns["choices"]).index(x.columns["choices"]["ABCD".index(x.answer)]) for x in examples
    )
    assert min(ranks.values()) > 70
    for example in examples[:20]:
        (right,) = (response for response in example.responses if response.reward)
        assert (
            f"\n{right.content.strip()}. {example.columns['choices'][right.scores['option']]}\n"
            in example.contexts["shuffled"]
        )
        assert example.contexts["shuffled"] != example.prompt


@pytest.mark.parametrize(
    ("checker", "puzzle", "right", "wrong"),
    [
        (
            solves_countdown,
            [[2, 3, 3], 3],
            ["3 * (3 - 2) = 3", "3 / (3 - 2)"],
            ["3", "3**(3-2)", "3 // (3-2)", "2/(3-3)", "len('233')", "3*(3-2)*1"],
        ),
        (
            solves_sudoku,
            "12" + "_" * 14,
            ["1234 3412 2143 4321", "1243 3421 2134 4312"],
            ["2134 3412 1243 4321", "1234 2341 3412 4123", "1235 3512 2153 5321"],
        ),
        (solves_sat, [3, [(1, 2), (-1, 3)]], ["101", "0 1 0"], ["100", "10", "1011", "121"]),
        (
            solves_knights_and_knaves,
            "A is a knight, B is a knave",
            ["B: Knave\nA is a knight"],
            ["A is a knight", "A is a knight, B is a knave, B is a knight"],
        ),
    ],
)
def test_checkers_take_any_solution_and_no_trick(checker, puzzle, right, wrong):
    assert [checker(f"<answer>{text}</answer>", puzzle) for text in right + wrong] == [1] * len(right) + [0] * len(
        wrong
    )


def test_a_knights_puzzle_is_solved_by_its_answer_as_it_is_worded():
    for example in envs.knights_and_knaves(30, difficulty=3):
        for line in example.prompt.splitlines()[1:-1]:
            first, second = (claim in example.answer for claim in re.findall(r"\w is a \w+", line))
            forms = {"if and only if": first == second, "If ": not first or second, " or ": first or second}
            is_true = next((value for form, value in forms.items() if form in line), first and second)
            assert is_true == (f"{line[0]} is a knight" in example.answer)


@pytest.mark.parametrize("name", ["ranking", "passage_scores", "relevance", "translation"])
def test_rankers_and_translators_get_most_for_the_solution(name):
    task = envs.task(name)
    rows = task.examples(8)
    right, wrong = (
        task.reward.of_text([Completion(x, y.solution) for x, y in zip(rows, said, strict=True)])["reward"]
        for said in (rows, [*rows[1:], rows[0]])
    )
    assert right.min() >= 0.8 - 1e-6, "the most that group_rank gives"
    assert wrong.mean() < right.mean() - 0.1
    assert not {x.prompt for x in task.examples(64)} & {x.prompt for x in task.examples(64, held_out=True)}
