import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl_llm import Prompts, Rollout, Score, UserError, rewards
from jaxrl_llm.data import to_examples
from tests import tiny

CHAT = [{"role": "user", "content": "b"}]
EXAMPLES = to_examples([{"prompt": "a", "answer": 7, "level": 1}, {"prompt": CHAT, "answer": "x\n#### 8"}])
ONE, TWO = tiny.VOCABULARY.index("1"), tiny.VOCABULARY.index("2")
LENGTH = np.array([[2, 1], [2, 2]])
ROLLOUT = Rollout(
    prompts=Prompts(np.array([[ONE], [TWO]]), np.array([1, 1]), ids=np.array([1, 0])),
    tokens=np.array([[[ONE, TWO], [TWO, ONE]], [[ONE, tiny.EOS], [TWO, TWO]]]),
    length=LENGTH,
    logprobs=None,
    written=np.arange(2) < LENGTH[..., None],
    turn=np.zeros((2, 2, 2), int),
    version=np.full((2, 2, 2), 5),
    stop=np.ones((2, 2), int),
    origin=np.zeros((2, 2), int),
    max_new_tokens=2,
)


@pytest.fixture
def score(model):
    def score(reward):
        values = reward.all_values(reward.device_values(ROLLOUT), ROLLOUT, model[0].tokenizer, EXAMPLES)
        total, _ = reward.scores(values, ROLLOUT)
        return np.where(total.valid, total.value, np.nan).ravel()

    return score


def test_a_host_reward_is_called_as_trl_calls_it(score):
    received = {}

    def reward(prompts, completions, **columns):
        assert (columns.pop("trainer_state").global_step, columns.pop("log_extra")("a", [])) == (0, None)
        columns.pop("log_metric")("a", 1)
        received.update(columns, prompts=prompts, completions=completions)
        return [True, 2, np.float16(0.5), None]

    np.testing.assert_array_equal(score(rewards.host(reward)), [1, 2, 0.5, np.nan])
    assert received == {
        "prompts": [CHAT, CHAT, "a", "a"],
        "completions": [[{"role": "assistant", "content": "12"}], [{"role": "assistant", "content": "2"}], "1", "22"],
        "completion_ids": [[ONE, TWO], [TWO], [ONE, tiny.EOS], [TWO, TWO]],
        "answer": ["8", "8", 7, 7],
        "raw_answer": ["x\n#### 8", "x\n#### 8", 7, 7],
        "level": [None, None, 1, 1],
    }


def test_both_kinds_combine_and_an_unscored_part_spoils_the_sum(score):
    async def graded(completions):
        return [1, 1, None, 0]

    total = 2 * rewards.host(graded) + rewards.length() * 0.5 - (lambda rollout: jnp.ones((2, 2)))
    assert total.names == ("length", "lambda", "graded")
    np.testing.assert_array_equal(score(total), [0.5, 0.75, np.nan, -1.5])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([0.5], "1 values for 4"),
        (0.5, "one float for 4"),
        (None, "one NoneType for 4"),
        ([0, 1, "1", 0], "must be a number"),
        ([0, 1, [1], 0], "must be a number"),
        ([0, 1, {"score": 1}, 0], "must be a number"),
        ([0, 1, float("inf"), 0], "infinity"),
    ],
)
def test_a_malformed_result_is_an_error_that_names_the_function(score, result, message):
    with pytest.raises(UserError, match=f"'mine'.*{message}"):
        score(rewards.host(lambda **columns: result, "mine"))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (rewards.host(lambda **columns: 1 / 0), r"ZeroDivisionError.*test_base.py, line \d+"),
        (rewards.jitted(lambda rollout: 1 / 0), "ZeroDivisionError"),
        (rewards.jitted(lambda rollout: jnp.ones(2)), r"must be \(2, 2\)"),
        (rewards.jitted(lambda rollout: jnp.full((2, 2), jnp.inf)), "infinity"),
    ],
)
def test_a_failing_reward_is_a_clear_error(score, reward, message):
    with pytest.raises(UserError, match=message):
        score(reward)


def given(name, *values):
    return rewards.host(lambda completions: list(values), name)


FIRST, SECOND, THIRD = given("a", 1, 1, 0, 0), given("b", 0.5, None, 0.5, None), given("c", 4, 4, 4, None)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (2 * FIRST - 1, [1, 1, -1, -1]),
        (FIRST + FIRST * SECOND, [1.5, np.nan, 0, np.nan]),
        (optax.linear_schedule(1, 0, 20) * THIRD, [3, 3, 3, np.nan]),
        (rewards.gated(FIRST, SECOND), [1.5, np.nan, 0, 0]),
        (rewards.gated(FIRST, SECOND, THIRD, at=[0, 0.6]), [1.5, np.nan, 0.5, np.nan]),
        (rewards.gated(FIRST, SECOND, THIRD, at=[1, 0.5]), [5.5, np.nan, 0, 0]),
        (rewards.where_scored(SECOND, THIRD), [4.5, 4, 4.5, np.nan]),
        (rewards.column("level") + 0 * rewards.finished(), [np.nan, np.nan, 1, 1]),
    ],
)
def test_mixes(score, reward, expected):
    np.testing.assert_allclose(score(reward), expected)


def of_text(reward, rows):
    examples = to_examples({"prompt": "?"} | row for row in rows)
    return reward.of_text([rewards.Completion(x, x.columns["text"], group=x.columns.get("group", 0)) for x in examples])


def test_par_is_the_mean_chance_of_beating_the_references():
    rows = [{"text": "", "score": 7, "reference_rewards": references} for references in ([7, 7], [7, 5], "[9, 7]")]
    found = of_text(rewards.par(rewards.column("score"), count=2), rows)["reward"]
    np.testing.assert_allclose(found, [0.5, (0.5 + 0.8808) / 2, (0.5 + 0.1192) / 2], atol=1e-4)


def test_a_routed_reward_runs_on_its_own_rows_and_has_their_outcome():
    reward = rewards.routed({"sums": 3 * rewards.math(), "*": rewards.qa(metric="f1") + rewards.format()})
    rows = [{"data_source": "sums", "text": "1/2", "answer": "0.5"}, {"text": "red car", "answer": "red bus"}]
    found = of_text(reward, rows)
    np.testing.assert_array_equal(
        [found["reward"], found["sums/math"], found["*/qa/f1"]], [[3, 0.5], [1, np.nan], [np.nan, 0.5]]
    )
    assert reward.outcome({name: Score.of(x[None]) for name, x in found.items()}).value.tolist() == [[1, 0]]


def test_votes():
    said = ["3", "5", r"\boxed{6/2}", "3", "none", "none", "none", "7", "5", "none"]
    rows = [{"text": text, "group": int(index > 6)} for index, text in enumerate(said)]
    assert of_text(rewards.majority_vote(), rows)["reward"].tolist() == [1, 0, 1, 1, 0, 0, 0, 1, 0, 0]
    rows[1]["text"], rows[8]["text"] = "7", "3.0"
    assert of_text(rewards.cross_vote(), rows)["reward"].tolist() == [0, 1, 0, 0, 0, 0, 0, 0, 1, 0]


def test_erank_ranks_all_responses_to_a_query_together():
    cases = [("q", 1, "9"), ("q", 1, "5"), ("q", 0, "9"), ("q", 0, "5"), ("q", 0, "4"), ("q", 0, "11"), ("r", 0, "1")]
    rows = [dict(query_id=query, relevant=relevant, text=text, reference_score=1) for query, relevant, text in cases]
    np.testing.assert_allclose(
        of_text(rewards.erank(), rows)["reward"], [1, 1 / 3, -1, -1, 0.91, -1, np.nan], rtol=1e-6
    )


def test_a_missing_column_is_found_before_any_call():
    with pytest.raises(UserError, match="needs the argument 'tests'"):
        rewards.host(lambda completions, tests: None).check(EXAMPLES)
