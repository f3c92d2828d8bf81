"""Each judged reward against its formula, with a judge whose verdicts are known."""

import re

import numpy as np
import pytest

from jaxrl_llm import UserError, judges
from jaxrl_llm.data import Example, to_examples
from jaxrl_llm.launch.reward_config import reward_maker
from jaxrl_llm.rewards import Completion
from tests.chats import Scripted, inside

NAN = np.nan


def values(reward, texts, key="reward", **columns):
    example = Example("q", columns=columns)
    reward.check([example])
    return reward.of_text([Completion(example, text) for text in texts])[key]


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def contains(text):
    """Meets a criterion whose last word it has, and fails on a response with "?"."""
    response = inside("response", text)
    return None if "?" in response else "Yes" if inside("criterion", text).split()[-1] in response else "No"


def larger(text):
    """Prefers the larger number, or scores each as itself. It fails on a 0."""
    numbers = [int(x) for x in re.findall(r"<response_\d+>\n(\d+)", text)]
    if 0 in numbers:
        return None
    if "Rank" in text:
        return " ".join(str(1 + x) for x in np.argsort(numbers)[::-1])
    return " ".join(map(str, numbers)) if "Score" in text else str(1 + (numbers[1] > numbers[0]))


def test_a_reference_is_shown_reasoning_is_not_and_a_failure_is_unscored():
    model = Scripted(
        lambda x: None if "??" in x else "Yes" if inside("response", x) == inside("reference", x) else "No"
    )
    reward = judges.judge_reference(model=model)
    close(values(reward, ["<think>1</think> 0", "1", "??"], answer=0), [1, 0, NAN])
    close(reward.of_text([Completion(Example("q"), "1")])["reward"], [NAN])


def test_a_soft_verdict_counts_as_right_above_a_half():
    reward = judges.judge("Is kind", Scripted(lambda x: [int(inside("response", x)), 2]), soft=True)
    close(values(reward, "16"), [1 / 3, 0.75])
    close(values(reward, "16", "judge/correct"), [0, 1])


def test_ratings_steps_principles_and_baselines():
    close(
        values(judges.judge_rating(highest=10, model=Scripted(lambda x: inside("response", x))), ["10", "4", "11"]),
        [1, 1 / 3, NAN],
    )
    for reduce, expected in dict(min=0, mean=2 / 3).items():
        reward = judges.judge_steps(reduce=reduce, model=Scripted(lambda x: "Yes, No, Yes"))
        close(values(reward, ["<think>a\n\nb</think>c", "a", " "]), [expected, NAN, 0])
    odds = Scripted(lambda x: [1e-30, 1e-3] if inside("criterion", x) == "Be brief." else None)
    close(values(judges.principle(model=odds), "a", principle="Be brief."), [np.log(1e-27)])
    close(values(judges.judge_pair(model=Scripted(larger)), "7350", baseline="5"), [1, 0, 0.5, NAN])
    close(
        values(judges.consistent(Scripted(lambda x: "Yes" if "since" in x else "No")), ["<think>since</think>1", "1"]),
        [1, 0],
    )


def test_a_rubric_has_weights_faults_and_vetoes():
    own = [
        {"criterion": "Says B", "points": 1},
        {"text": "Says F", "weight": -2},
        dict(text="Says V", weight=0, veto=True),
    ]
    reward = judges.rubric([judges.Criterion("Says A", 3)], "rubric", model=Scripted(contains))
    texts = ["ABV", "AV", "ABFV", "AB", "F", "ABV?"]
    close(values(reward, texts, rubric=own), [1, 0.75, 0.5, 0, -0.5, NAN])
    close(values(reward, texts, "rubric/correct", rubric=own), [1, 0, 0, 0, 0, NAN])
    tiered = judges.rubric([{"text": "Is clear", "tiers": list("abcde")}], power=0.5, model=Scripted(lambda x: "2"))
    close(values(tiered, "a"), [0.5])
    close(values(judges.rubric(model=Scripted(contains)), ["AB"], rubric='["Says A", "Says B", "Says C"]'), [2 / 3])


@pytest.mark.parametrize(
    "entry", [3, {"weight": 1}, dict(text="a", weight="high"), dict(text="a", veto="no"), dict(text="a", weight=-1)]
)
def test_a_bad_rubric_is_found_in_any_row_before_a_run(entry):
    rows = to_examples([{"question": "q", "rubric": ["fine"]}, {"question": "q", "rubric": [entry]}])
    with pytest.raises(UserError, match="row 2"):
        judges.rubric(model=Scripted(str)).check(rows)


def test_nuggets_have_three_levels_and_default_to_the_gold():
    reward = judges.nuggets(model=Scripted(lambda x: str(1 + inside("response", x).count(inside("criterion", x)[-1]))))
    close(values(reward, ["AAB", "BB"], nuggets=["A", {"text": "B", "importance": "okay"}]), [1.25 / 1.5, 1 / 3])
    close(values(reward, ["77", "8"], answer=7), [1, 0])


def test_evidence_counts_if_it_is_named_cited_and_joined_to_the_answer():
    def script(text):
        if statement := inside("statement", text):
            return "Yes" if f"<page>\n{statement}\n" in text else "No"
        entity = re.search(r"what (E\d) is", text)[1]
        return None if "!" in text else "Yes" if entity in inside("response", text) else "No"

    row = dict(statements=["<E0> x <E1>", "<E1> y <E2>", "<E2> z"], documents=["E0 x E1", "E1 y E2", "E2 z"])
    texts = ["E0 E1 E2 [3][2][1]", "E0 E1 E2 [1][3][9]", "E0 E1 [1][2][3]", "E1 E2 [1][2][3]", "E0 E1 E2", "! [1]"]
    close(values(judges.evidence_chain(model=Scripted(script)), texts, **row), [1, 1 / 3, 1 / 3, 0, 0, NAN])
    close(values(judges.evidence_chain(2, Scripted(script)), texts[:1], **row), [0])


def test_a_knockout_meets_in_seeded_order_and_ranks_by_round_then_points():
    rounds = []

    def play(matches):
        rounds.append([(a, b) for group, a, b in matches if group == 0])
        return [(0, 1) if (a, b) == (0, 7) and len(rounds) == 2 else (8 - a, 8 - b) for _, a, b in matches]

    eight, three, one = judges.knockout([8, 3, 1], play)
    assert rounds == [[(n, 7) for n in range(7)], [(0, 7), (3, 4), (1, 6), (2, 5)], [(7, 3), (1, 2)], [(3, 1)]]
    close(7 - 7 * np.array(eight), [4, 0, 2, 1, 5, 6, 7, 3])
    assert (three, one) == ([1, 0, 0.5], [None])  # As in the authors' code, the unpaired last entry goes on.


def test_a_match_without_a_result_leaves_its_sides_unscored():
    found = judges.knockout(
        [5], lambda matches: [None if {a, b} in ({2, 4}, {1, 3}) else (8 - a, 8 - b) for _, a, b in matches]
    )
    assert found == [[1, None, None, None, 0]]


def test_group_rewards():
    model = Scripted(larger)
    close(values(judges.tournament(model=model), "2945"), [0, 1, 1 / 3, 2 / 3])
    close(values(judges.tournament(model=model), "204"), [0, NAN, 1])
    close(values(judges.judge_group(model=model), "174"), [0, 2 / 3, 1 / 3])
    close(values(judges.judge_group(ranks=True, model=model), "174"), [0, 1, 0.5])
    close(values(judges.all_pairs(model=model), "1740"), np.array([-2 / 3, 2 / 3, 0, NAN]) / np.sqrt(0.5 + 1e-6))
    for reward in (judges.tournament, judges.judge_group, judges.all_pairs, judges.against_random):
        close(values(reward(model=model), "1"), [NAN])


def test_brpo_draws_a_reference_and_signs_the_rest():
    places = set()
    for texts in ("2945", "1368", "7215", "9876", "3517"):
        found = values(judges.against_random(model=Scripted(larger)), texts)
        (place,) = np.flatnonzero(found == 0)
        close(found, [np.sign(int(x) - int(texts[place])) for x in texts])
        places.add(place)
    assert len(places) > 1


def test_pairwise_advantages_of_differences_are_grpos():
    rewards = np.array([1.0, 0, 3, 0.5])
    close(judges.pairwise_advantages(rewards[:, None] - rewards), (rewards - rewards.mean()) / rewards.std(ddof=1))
    close(judges.pairwise_advantages(np.zeros((3, 3))), [0, 0, 0])


def test_rules_are_explained_extracted_and_merged():
    def script(text):
        if better := inside("preferred", text):
            return None if better == "lost" else f"since {better}"
        if explanation := inside("explanation", text):
            return f"Rules:\n- Is {explanation.split()[1]}\n- Is true"
        return "\n".join(sorted({x.lower() for x in inside("rules", text).splitlines()}))

    rows = to_examples({"prompt": "q", "chosen": x, "rejected": "no"} for x in ("kind", "KIND", "lost", "brief"))
    assert judges.extract_rules(rows, Scripted(script), at_once=3) == ["is brief", "is kind", "is true"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("judge", "No model is named"),
        ("judge(model='m', sof=true)", "Did you mean 'soft'"),
        ("judge(model=Judge('m'), votes=3)", "to the Judge itself"),
        ("judge(model='http://127.0.0.1/v1')", "goes in Endpoint"),
        ("judge_group(model='m', soft=true)", "cannot be soft"),
        ("judge(model=Endpoint('http://127.0.0.1/v1', 'm', api_key='sk-made-up'))", "api_key"),
    ],
)
def test_mistakes_in_a_config(text, reason):
    with pytest.raises(UserError, match=reason) as caught:
        reward_maker(text)()
    assert "sk-made-up" not in str(caught.value)
