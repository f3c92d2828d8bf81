"""Hints, replay and partial rollouts, with a scripted policy."""

import json
import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import Origin, losses, strategies
from jaxrl_llm.chat import ChatModel, Reply
from jaxrl_llm.core.prepare import run_pipeline
from jaxrl_llm.recipes import hinted, replayed, scheduled
from jaxrl_llm.rollout import Environment, Feedback
from tests.scripted import of, play, says

ROWS = [{"prompt": "hard?", "solution": "abcdefgh", "answer": "yes"}, {"prompt": "easy?", "answer": "yes"}]
YES = says("yes")


def shown(word):
    """Right on the easy prompt, and on the hard one only if its context has `word`."""
    return lambda context, branch: "yes" if "easy" in context or word in context else f"no{branch}"


class Teacher(ChatModel):
    def __init__(self):
        self.seen = []

    def _replies(self, chats, max_tokens, temperature, seed):
        self.seen += [chat[0]["content"] for chat in chats]
        return [Reply("look left")] * len(chats)

    def _logprobs(self, chats, choices):
        verdicts = ("no" if "Is polite" in chat[0]["content"] else "yes" for chat in chats)
        return [[0.0 if choice.lower() == verdict else -9.0 for choice in choices] for verdict in verdicts]


class Door(Environment):
    measures = ("knocks",)

    def step(self, message):
        done = message["content"].endswith(".")
        return Feedback("[shut]", reward=0.25 * ("yes" in message["content"]), done=done, measures={"knocks": 1})


def prepared(algorithm, batch):
    step = jrl.train.Step(None, algorithm, YES, None, jrl.Sampling())
    batch = replace(batch, key=jax.random.key(0), old_logprobs=batch.mask * -2.0, ref_logprobs=batch.mask * -2.0)
    return jax.jit(lambda x: run_pipeline(step.algorithm, x, {}, None)[0])(batch)


def slopes(algorithm, batch):
    """Of the loss, by each response's first log-probability, which is -2 under the plain prompt."""
    batch = prepared(algorithm, batch)
    return jax.jit(jax.grad(lambda x: algorithm.objective({"logprobs": x}, batch)[0]))(batch.old_logprobs)[..., 0]


def test_ghpo_shows_no_more_than_it_must_and_keeps_the_hint():
    played, _, listed = play(hinted.ghpo(), shown("abcd"), ROWS, YES)
    assert [x["prompt"][-5:] for x in listed] == ["\nabcd"] * 2 + ["easy?"] * 2
    assert of(listed, "agent", "reward") == [1] * 4 and played.sampled == 8 * 4
    assert of(play(hinted.ghpo(after=1), shown("abcd"), ROWS, YES)[2], "agent", "reward") == [0, 0, 1, 1]


def test_guide_trains_under_the_plain_prompt_against_the_sampler():
    teacher = Teacher()
    algorithm = hinted.guide(strategies.written_hint(teacher))
    _, batch, listed = play(algorithm, shown("Hint: look left"), ROWS, YES)
    assert of(listed, "agent", "prompt", "reward") == [("hard?", 0)] * 2 + [("hard?", 1)] * 2 + [("easy?", 1)] * 2
    assert batch.origin[0].tolist() == [0, 0, Origin.GUIDED, Origin.GUIDED]
    assert len(teacher.seen) == 1 and "abcdefgh" in teacher.seen[0]
    plain, _, guided, _ = slopes(algorithm, batch)[0]
    assert guided / plain == pytest.approx(-math.exp(-2) / 0.5, rel=1e-5)
    plain, _, guided, _ = slopes(replace(algorithm, transforms=[strategies.as_if_unguided]), batch)[0]
    assert guided / plain == pytest.approx(-1)
    play(algorithm, shown("Hint: mine"), [ROWS[0] | {"hint": "mine"}], YES)
    assert len(teacher.seen) == 1


def test_egsr_replaces_one_response_unless_there_is_no_solution():
    _, batch, listed = play(hinted.egsr(), shown("abcdefgh"), [ROWS[0], {"prompt": "bare?"}], YES, group_size=3)
    assert of(listed, "agent", "text") == ["no0", "no1", "yes", "no0", "no1", "no2"]
    assert batch.origin.tolist() == [[0, 0, Origin.GUIDED], [0, 0, 0]]
    with pytest.raises(jrl.UserError, match="may name solution, answer"):
        strategies.expert_solution("{hint}")


def test_critique_grpo_adds_the_right_revision_with_a_saturating_objective():
    algorithm = hinted.critique_grpo()
    _, batch, listed = play(algorithm, shown("wrong:\nno1"), ROWS[:1], YES, group_size=3, limit=10)
    assert of(listed, "agent", "prompt", "text") == [("hard?", "no0"), ("hard?", "no1"), ("hard?", "yes")]
    p = math.exp(-2)
    expected = np.array([1 / 3, 1 / 3, -2 / 3 * 0.1 * p / (p + 0.1) ** 2]) / 30
    np.testing.assert_allclose(slopes(algorithm, batch)[0], expected, rtol=1e-5)
    assert losses.saturating(0.1)(1.0, 1.0, math.log(0.1)) == pytest.approx(-0.5)


@pytest.mark.parametrize(("step", "counts"), [(0, [4, 2, 0]), (20, [2, 1, 0]), (30, [0, 0, 0])])
def test_ruscarl_s_scaffold_falls_within_a_group_and_over_the_run(step, counts):
    rows = [{"prompt": "q", "rubric": ["@a", "@b", "@c", {"text": "@d", "weight": -1}]}]
    _, batch, listed = play(hinted.ruscarl(101), lambda context, _: str(context.count("@")), rows, YES, 3, step=step)
    assert of(listed, "agent", "prompt", "text") == [("q", str(count)) for count in counts]
    assert (batch.origin[0] == Origin.GUIDED).tolist() == [count > 0 for count in counts]


def test_rgr_grpo_revises_by_the_unmet_criteria_and_pays_in_full_for_the_facts():
    teacher, rubric = Teacher(), [{"text": "Is true", "kind": "factual"}, "Is polite"]
    rows = [{"prompt": "q", "rubric": rubric}, {"prompt": "r", "rubric": rubric[:1]}]
    reward = jrl.judges.rubric(model=teacher, soft=True)
    reward += 0 * jrl.judges.rubric(column="facts", name="facts", model=teacher, soft=True)
    algorithm = hinted.rgr_grpo(teacher)
    _, batch, listed = play(
        algorithm, lambda context, _: context.partition("these:\n")[2][:12].upper() or "x", rows, reward
    )
    assert of(listed, "agent", "text") == ["x", "- IS POLITE\n", "x", "x"]
    assert batch.origin.tolist() == [[0, Origin.GUIDED], [0, 0]]
    np.testing.assert_allclose(batch.reward.value[0], 0.5, atol=1e-3)
    np.testing.assert_allclose(prepared(algorithm, batch).reward.value, 1, atol=1e-6)


def test_agent_rlvr_pairs_a_guided_pass_with_a_failure():
    def script(context, branch):
        return "knock" if "[shut]" not in context else "yes." if "Guidance: look left" in context else "no."

    teacher = Teacher()
    algorithm = hinted.agent_rlvr(strategies.written_review(teacher), environment=Door())
    _, batch, listed = play(algorithm, script, ROWS[:1], YES)
    assert of(listed, "agent", "prompt", "reward") == [("hard?", 0)] * 2 + [("hard?", 1.25)] * 2
    assert "knock[shut]no." in teacher.seen[0]
    found = np.sign(slopes(algorithm, batch)[0])
    assert sorted(found[:2]) == [0, 1] and sorted(found[2:]) == [-1, 0]


@pytest.mark.parametrize(("weighted", "sizes"), [(False, [35, 11, 8]), (True, [64, 16, 8])])
def test_dars(weighted, sizes):
    rows = [{"prompt": str(right)} for right in (0, 2, 4)]
    algorithm = scheduled.dars(weighted=weighted)
    played, _, _ = play(algorithm, lambda x, branch: "yes" if branch < int(x[0]) else "no", rows, YES, 8, limit=8)
    assert played.rollout.valid.sum(axis=1).tolist() == sizes


def test_rest_rl_goes_on_from_the_best_lines_and_trains_on_the_rest():
    def script(context, branch):
        return {"q": ["a\nb\nyes", "no"][branch], "flat": "a\nyes"}.get(context, "yes"[: 2 + branch])

    algorithm = replayed.rest_rl()
    _, batch, listed = play(algorithm, script, [{"prompt": "q"}, {"prompt": "flat"}], YES)
    assert of(listed, "continuer", "text", "reward") == [("a\nye", 0), ("a\nyes", 1), ("a\nb\nye", 0), ("a\nb\nyes", 1)]
    assert prepared(algorithm, batch).mask.sum(axis=-1).tolist() == [[8, 3], [0, 0], [3, 4], [3, 4]]


def test_arpo_replays_a_whole_episode_of_the_same_task_with_its_own_version():
    def script(word):
        return lambda context, branch: "no." if branch else f"{word}." if "[shut]" in context else "knock"

    algorithm = replayed.arpo(environment=Door(), memory_bytes=4096)
    first, before, _ = play(algorithm, lambda x, n: script("no" if "easy" in x else "yes")(x, n), ROWS, YES, step=3)
    second, batch, listed = play(algorithm, script("no"), ROWS, YES, step=4, memory=first.memory)
    assert of(listed, "agent", "reward") == [1.25, 0, 0, 0] and batch.origin.tolist() == [[Origin.REPLAYED, 0], [0, 0]]
    for read in (
        lambda x: x.tokens,
        lambda x: x.mask,
        lambda x: x.sampler_logprobs,
        lambda x: x.extras["turn_rewards"],
    ):
        np.testing.assert_array_equal(read(batch)[0, 0], read(before)[0, 0])
    assert {*second.rollout.version[0, 0][batch.mask[0, 0]]} == {3} and {*second.rollout.version[0, 1]} == {4}
    np.testing.assert_array_equal(second.memory, first.memory)

    room = len(first.memory.tobytes().rstrip(b"\0")) + 20
    full = play(replayed.arpo(environment=Door(), memory_bytes=room), script("yes"), ROWS, YES)[0].memory
    assert [*json.loads(full.tobytes().rstrip(b"\0"))] == ["1"]


def test_rorecomp_defers_long_right_and_short_wrong_responses():
    algorithm, texts = replayed.rorecomp(share=0.5), ["yes!!", "yes", "no", "nooo"]
    first, batch, _ = play(algorithm, lambda _, branch: texts[branch], ROWS[:1], YES, 4)
    assert prepared(algorithm, batch).mask.any(axis=-1).tolist() == [[False, True, False, True]]
    _, batch, listed = play(algorithm, lambda *_: "no", ROWS[:1], YES, 4, memory=first.memory)
    assert of(listed, "agent", "text")[4:] == ["yes!!", "no"] and {*batch.origin[1, :2]} == {Origin.REPLAYED}
    assert prepared(algorithm, batch).advantages[1, :2, 0].tolist() == [1, -1]


@pytest.mark.parametrize(("lag", "versions"), [(3, [0] * 4 + [1] * 4 + [2] * 3), (1, [0] * 4 + [1] * 7)])
def test_partial_rollouts_carry_a_group_over_with_its_prompt(lag, versions):
    def script(context, branch):
        is_long = "hard?0" in context or (context == "hard?" and branch)
        return ("0123456yes" if is_long else "no")[len(context) - 5 :]

    algorithm, memory, trained = jrl.recipes.dapo(strategy=strategies.partial_rollouts(4, lag)), None, []
    for step in range(3):
        rows = [ROWS[0] if step == 0 else {"prompt": f"a{step}..?"}, {"prompt": f"b{step}..?"}]
        played, _, listed = play(algorithm, script, rows, YES, step=step, memory=memory)
        memory, trained = played.memory, [*trained, of(listed, "agent", "prompt")[::2]]
        if listed[0]["prompt"] == "hard?":
            assert of(listed, "agent", "text", "reward")[:2] == [("no", 0), ("0123456yes", 1)]
            assert played.rollout.version[0, 1, :11].tolist() == versions
            assert played.rollout.version[0, 0, :3].tolist() == [0] * 3
    later = [["a1..?", "b1..?"], ["hard?", "a2..?"]] if lag == 3 else [["hard?", "a1..?"], ["b1..?", "a2..?"]]
    assert trained == [["b0..?"], *later]


def test_difficulty_weights():
    _, batch, _ = play(
        jrl.recipes.grpo(strategy=strategies.independent), lambda _, n: "no" if n else "yes", ROWS, YES, 4
    )
    ratio = slopes(scheduled.difficulty_weights(2.0), batch) / slopes(jrl.recipes.grpo(), batch)
    np.testing.assert_allclose(ratio, 4 * 2 * 3 / 16, rtol=1e-6)
