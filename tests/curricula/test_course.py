"""A curriculum in the loop."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm.curricula import Curriculum, Results, Syllabus
from tests import tiny

ROWS = [{"question": f"What is {'1' * n}?", "answer": "1", "level": n % 3} for n in range(1, 10)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.load(tiny.write_model(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1))


def course_of(policy, curriculum, **changes):
    algorithm = jrl.recipes.grpo(curriculum=curriculum, **changes)
    step = jrl.make_step(policy, algorithm, tiny.starts_odd, optax.adam(1e-2), jrl.Sampling(4, 6, narrowings=0))
    dataset = jrl.data.Dataset(policy.tokenizer, ROWS)
    return step, dataset, jrl.train.Course(step, dataset, 2)


def test_a_curriculum_chooses_sees_all_rounds_and_measures(model):
    (policy, params), seen, measured = model, [], []

    def observe(state, syllabus, results):
        seen.append(results)
        return state + 1

    def measure(state, syllabus, examiner):
        if examiner.step == 0:
            long = jrl.data.to_examples([{"question": "1" * 99, "answer": "1"}])
            measured.append(examiner.pass_rates([*syllabus.dataset.examples[:2], *long, syllabus.dataset.examples[2]]))
            measured.append(list(examiner.states([0, 8, 3])))
        return state

    never = jrl.responses.Refill(lambda batch: batch.length < 0, rounds=2)
    curriculum = Curriculum(lambda syllabus: 3, lambda state, syllabus, draw: [state, draw], observe, measure)
    step, dataset, course = course_of(policy, curriculum, refill=never)
    state = course.start(step.init(params, jax.random.key(0)))
    for _ in range(2):
        state, _ = course(state)
    assert [x.rows.tolist() for x in seen] == [[3, 0, 3, 1], [4, 2, 4, 3]]
    assert set(np.concatenate([x.rewards.ravel() for x in seen])) == {0, 1}
    assert int(state.memory["curriculum"]) == 5

    rates, states = measured
    assert np.isnan(rates).tolist() == [False, False, True, False] and 0 < np.nanmean(rates) < 1
    prompts = dataset.batch([0, 8, 3])
    assert list(map(len, states)) == prompts.length.tolist()
    logits = np.asarray(jax.jit(policy)(params, prompts.tokens))[1, : prompts.length[1], :28]
    np.testing.assert_allclose(states[1] @ np.asarray(policy.head(params)[0]).T[:, :28], logits, atol=1e-4)
    with pytest.raises(jrl.UserError, match="Course"):
        step(state, prompts)


def test_problems_that_a_curriculum_writes_are_drawn_and_bad_curricula_are_refused(model):
    policy, params = model
    own = jrl.data.to_examples([{"question": "What is 77?", "answer": "77"}])
    plain = Curriculum(lambda syllabus: 0, lambda state, syllabus, draw: [9, 0])
    step, _, course = course_of(policy, replace(plain, written=lambda state, syllabus: own))
    state = course.start(first := step.init(params, jax.random.key(0)))
    prompts, examples = course._prompts.at(state)
    drawn = prompts(0)
    assert "77" in policy.tokenizer.decode(drawn.tokens[0].tolist()) and examples[drawn.ids[0]].answer == "77"
    with pytest.raises(jrl.UserError, match="2 rows from 0 to 8"):
        course_of(policy, plain)[2]._prompts.at(state).prompts(0)
    with pytest.raises(jrl.UserError, match="keep its shapes"):
        course_of(policy, replace(plain, measure=lambda *_: np.zeros(2)))[2].start(first)
    with pytest.raises(jrl.UserError, match="takes none"):
        jrl.recipes.sft(curriculum=plain)


def test_the_documented_curriculum_leaves_solved_rows_out(model):
    names, page = {}, Path(__file__).parents[2] / "docs" / "curricula.md"
    exec(page.read_text().split("```python")[1].split("```")[0], names)
    curriculum, syllabus = names["unsolved"], Syllabus(jrl.data.Dataset(model[0].tokenizer, ROWS[:2]), 8)
    state = curriculum.observe(curriculum.init(syllabus), syllabus, Results(np.array([0]), *np.ones((2, 1, 4))))
    assert {*curriculum.choose(state, syllabus, 0)} == {1}
