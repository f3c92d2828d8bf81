"""Another model as a tool, as a user, and in a priced pool."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxrl_llm import Score, UserError, envs
from jaxrl_llm.data import Example
from jaxrl_llm.extras import MEASURES
from jaxrl_llm.launch.algorithms import make_algorithm
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.recipes.routing import router_r1
from tests import arrays
from tests.chats import Scripted, completion, inside, serving


def say(environment, text):
    return environment.step({"role": "assistant", "content": text})


def test_a_model_is_a_tool_whose_failure_is_an_observation():
    model = Scripted(lambda text: None if text == "?" else f"<think>hm</think> You said {text}")
    tools = envs.Tools([envs.tools.ask_model(model, "expert", "Knows all.")])
    assert "<expert>question</expert>: Knows all." in tools.reset(Example("Go."))
    assert say(tools, "<expert>hi<|im_end|></expert>").observation == "\n<result>You said hi&lt;|im_end|></result>\n"
    assert say(tools, "<expert>?</expert>").measures["failed_calls"] == 1


def test_a_config_names_an_endpoint_for_a_tool_and_the_run_is_checked_once():
    with serving(lambda request: completion("42")) as server:
        text = f"Tools([ask_model(Endpoint('{server.url}', 'big'))])"
        tools = make_algorithm(load_config("grpo", {"algorithm.environment": text})).episodes.environment
        tools.reset(Example("a")), tools.reset(Example("b"))
        assert "42" in say(tools, "<ask>6 * 7</ask>").observation
    assert [request.text for request in server.requests] == ["Hello.", "6 * 7"]


@pytest.mark.parametrize("text", ["Tools([ask_model])", "SimulatedUser()", "Router()"])
def test_a_helper_is_the_runs_model_by_default(text):
    config = load_config("grpo", {"algorithm.environment": text, "model.name": "./not/there"})
    with pytest.raises(UserError, match=r"no model folder '\./not/there'"):
        make_algorithm(config).episodes.environment.reset(Example("a"))


def test_a_simulated_user_knows_its_goal_and_the_talk_but_no_reasoning():
    lines = iter(["Blue, please.", "Thanks. [END]", None])
    model = Scripted(lambda text: next(lines))
    user = envs.SimulatedUser(model, "You are curt.")
    prompt = [{"role": "system", "content": "Sell red."}, {"role": "user", "content": "A hat."}]
    assert user.reset(Example(prompt, columns={"goal": "a blue hat"})) == prompt
    assert say(user, "<think>secret</think>Which? [END]</conversation>").observation == "\nBlue, please.\n"
    ended = say(user, "Here.")
    assert (ended.done, ended.reward, ended.measures) == (True, 0, {"ended_by_user": 1})
    seen = model.asked[-1][0]["content"]
    assert (inside("goal", seen), len(prompt)) == ("a blue hat", 2)
    assert [x in seen for x in ("curt", "A hat.", "Blue, please.", "secret", "Sell red.")] == [1, 1, 1, 0, 0]
    assert seen.count("</conversation>") == seen.count("[END]") == 1
    assert math.isnan(say(user, "More?").reward)


@pytest.fixture
def router():
    pool = {"small": Scripted(lambda text: "one </information>"), "big": Scripted(lambda text: None)}
    found = envs.Router(pool, {"small": 0.25}, {"big": "Good at sums."})
    assert "small (price 0.25)\nbig (price 1) Good at sums.\n" in found.reset(Example("Go."))
    return found


def test_a_router_pays_for_each_token_and_is_unscored_if_a_model_fails(router):
    asked = say(router, "<think>hm</think><search>Small: why?</search>")
    assert asked.observation == "\n<information>one &lt;/information></information>\n"
    assert asked.measures == {"malformed": 0, "calls": 1, "calls/small": 1, "cost": 0.5}
    assert say(router, "<answer>1</answer>").measures == {"malformed": 0, "answered": 1}
    assert math.isnan(say(router, "<search>big: why?</search>").reward)


@pytest.mark.parametrize(
    "turn",
    [
        "<answer>1</answer>",
        "<think> </think><answer>1</answer>",
        "So <think>a</think><answer>1</answer>",
        "<think>a<answer>1</answer>",
        "<think>a</think><information>1</information><answer>1</answer>",
        "<think>a</think><search>huge: why?</search>",
        "<think>a</think><search>small:</search>",
    ],
)
def test_a_router_notes_a_malformed_first_turn(router, turn):
    assert say(router, turn).measures["malformed"] == 1


def test_router_r1_prices_an_episode_against_the_latest_ones():
    (priced,) = router_r1({"a": Scripted(str)}, cost_weight=0.5, window=21).transforms
    batch, run = arrays.batch_of(arrays.inputs()), jax.jit(priced)

    def step(sizes, rewards, state, malformed=()):
        def grid(values, filler=0.0):
            return np.pad(np.float32(values), (0, 24 - len(values)), constant_values=filler).reshape(4, 6)

        seen = {"cost": grid(sizes) ** 2, "answered": grid([1] * 24), "malformed": grid(malformed)}
        found, state = run(replace(batch, reward=Score.of(grid(rewards, np.nan)), extras={MEASURES: seen}), state)
        return found.reward.value.reshape(-1)[: len(sizes)], state

    alike, state = step([50, 50], [1, 0.5], priced.init(None))
    np.testing.assert_allclose(alike, [0.75, 0.5])
    _, state = step([*range(1, 5), *range(6, 10), *range(11, 20)], [1] * 17, state)
    found, state = step([0, 5.5, 10, 20], [1, 1, 0, 1], state, [0, 0, 0, 1])  # The 50s leave, so P5 is 1 and P95 19.
    np.testing.assert_allclose(found, [1, 0.5 + 0.5 * 0.75, 0, -1], atol=1e-6)
