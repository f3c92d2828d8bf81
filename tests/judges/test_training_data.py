"""The questions that a judge is trained on, and the rewards for its answers."""

import pytest

from jaxrl_llm import UserError, envs, judges, verifiers
from jaxrl_llm.data import to_examples
from tests.chats import inside


def test_each_pair_comes_in_both_orders_with_its_true_verdict():
    rows = envs.arithmetic(3)
    training, evaluation = judges.as_comparisons()(rows[:2], rows[2:])
    assert [x.columns["verdict"] for x in (*training, *evaluation)] == ["1", "2"] * 3
    for place, lesson in enumerate((*training, *evaluation)):
        assert inside(f"response_{lesson.answer}", lesson.prompt) == rows[place // 2].responses[0].content
    with pytest.raises(UserError, match="a better and a worse response"):
        judges.as_comparisons()(to_examples([{"question": "q", "answer": "1"}]), [])


def test_scorings_have_one_best_response_in_varied_places():
    row = {"responses": ["c", "best", "tied", "d", "e"], "rewards": [1, 5, 5, 0, -1]}
    lessons, _ = judges.as_scorings(3)(to_examples(row | {"prompt": str(n)} for n in range(9)), [])
    assert {inside(f"response_{x.answer}", x.prompt) for x in lessons} == {"best"}
    assert {(x.answer, x.columns["candidates"], "tied" in x.prompt) for x in lessons} == {(n, 3, False) for n in "123"}


def test_master_rm_adds_openings_as_wrong_unless_they_hold_the_answer():
    texts = ["Let us see. It is 1000.", "It is 1,000. Sure.", "1000 and 2 occur. So 5.", "It is 7."]
    rows = to_examples([{"question": "q", "answer": "1000", "responses": texts, "rewards": [1, 1, 0, 0]}])
    for share, added in ((0, {}), (1, {"Let us see.": "No"})):
        lessons, _ = judges.as_verdicts(openings=share)(rows, [])
        found = {inside("response", x.prompt): x.responses[0].content for x in lessons}
        assert found == dict(zip(texts, ["Yes", "Yes", "No", "No"], strict=True)) | added
        assert {inside("reference", x.prompt) for x in lessons} == {"1000"}


def test_a_principle_is_taught_as_the_reward_asks_it():
    rows = to_examples([{"prompt": "q", "completion": "a", "label": False, "principle": "Be brief."}])
    (lesson,), _ = judges.as_verdicts()(rows, [])
    assert (lesson.prompt, lesson.answer) == (judges.questions.criterion("q", "a", "Be brief.").prompt(False), "No")


def test_a_judge_in_training_loses_by_a_tie_or_no_verdict():
    replies = ["<verdict>3, 8, 1</verdict>", "8, 8, 1", "9, 8, 1", "3, 8", "Hm"]
    assert [verifiers.best_scored(x, "2", 3)["reward"] for x in replies] == [1, -1, -1, -1, -1]
    assert [verifiers.right_verdict(x, 2) for x in ("<verdict>2</verdict>", "1", "1, 2", "")] == [1, 0, 0, 0]
