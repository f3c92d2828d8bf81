"""The methods with judges and other models."""

import json
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from jaxrl_llm.configs.methods.judged import METHODS

from jaxrl_llm import Score, chat, judges
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.data import Example
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.reward_config import reward_maker
from jaxrl_llm.launch.trained import load_run
from jaxrl_llm.launch.training import train
from jaxrl_llm.recipes import judged
from jaxrl_llm.rewards import Completion
from tests import arrays, tiny
from tests.chats import Scripted, completion, inside, serving
from tests.recipes.test_by_name import SMALL


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.fixture
def run(folder, monkeypatch):
    tiny.train_on_one_device(monkeypatch)

    def run(workdir, settings):
        train(load_config("grpo", SMALL | settings | {"model.name": folder}), workdir)
        return RunDirectory(workdir)

    return run


@pytest.mark.slow
def test_the_policy_judges_with_its_current_weights_and_resumes_bit_for_bit(run, folder, tmp_path):
    settings = {"reward": "judge(model=POLICY, soft=true)"}
    run(tmp_path / "broken", settings | {"steps": 1})
    after_one = chat.Loaded(*load_run(tmp_path / "broken", mesh=tiny.load(folder)[0].mesh)[:2])
    samples = run(tmp_path / "broken", settings).samples.read()
    run(tmp_path / "whole", settings)
    chex.assert_trees_all_equal(*(jax.device_get(load_run(tmp_path / x)[1]) for x in ("broken", "whole")))
    later = [x for x in samples if x["step"] == 2]
    cases = [(x["prompt"], x["completion"].strip()) for x in later]
    found, stale = (judges.Judge(model, soft=True).verdicts(cases) for model in (after_one, folder))
    np.testing.assert_allclose([x["reward"] for x in later], found, rtol=1e-4)
    assert not np.allclose(found, stale, rtol=1e-2)


def test_a_run_with_an_endpoint_counts_its_failures_and_writes_no_key(run, tmp_path, monkeypatch, caplog):
    def respond(request):
        size = len(inside("response", request.text) or "ping")
        return (400, {}, request.headers["Authorization"]) if size == 5 else completion(["No", "Yes"][size % 2])

    monkeypatch.setenv("JUDGE_KEY", "sk-made-up-0123456789")
    with serving(respond) as server:
        directory = run(tmp_path, {"reward": f"judge(model=Endpoint('{server.url}', 'm', 'JUDGE_KEY'))"})
    sizes = [len(x["completion"].strip()) for x in directory.samples.read()]
    assert [x["reward"] for x in directory.samples.read()] == [None if x == 5 else x % 2 for x in sizes]
    assert sum(record["reward/unscored"] for record in directory.metrics.read()) == sizes.count(5) > 0
    assert "JUDGE_KEY" in json.dumps(directory.read_manifest())
    assert "Bearer [key]" in caplog.text
    assert not any(b"sk-made-up" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def prepared(algorithm, outcome):
    x = arrays.inputs_for(algorithm) | {"outcome": np.float32(outcome), "score": np.zeros((4, 6), "f4")}
    return arrays.runner(algorithm)(x)["batch"]


def test_brpo_and_think_rm_keep_the_judges_numbers_and_brpo_drops_lopsided_groups():
    signs = np.array([[0, 1, 1, 1, 1, -1], [0, 1, 1, 1, 1, 1], [-1, -1, 0, -1, -1, -1], [1, -1, 1, -1, 0, -1]])
    np.testing.assert_array_equal(prepared(judged.think_rm(), signs).advantages[..., 0], signs)
    np.testing.assert_array_equal(prepared(judged.brpo(), signs).advantages[..., 0], signs * [[1], [0], [0], [1]])


def test_arenarls_anchor_is_not_trained_on():
    batch = prepared(judged.arenarl(), np.tile([0, 0.2, 0.4, 0.6, 0.8, 1], (4, 1)))
    np.testing.assert_allclose(batch.advantages[0, :, 0], np.array([-2, -1, 0, 1, 2, 0]) / 2.5**0.5, atol=1e-4)


def test_c_grpo_scales_right_answers_by_their_evidence():
    right, chain = Score.of(np.tile([1, 1, 1, 0, 0, 0], (4, 1))), np.outer([1, 0, 0, 0], [0, 0.25, 0.5, 0.5, 0, 0])
    batch = replace(
        arrays.batch_of(arrays.inputs()), reward=right, outcome=right, rewards={"evidence_chain": Score.of(chain)}
    )
    for relative, expected in ((True, [0.7, 0.85, 1]), (False, [0.7, 0.775, 0.85])):
        found = judged.c_grpo(relative=relative).transforms[0](batch).reward.value
        np.testing.assert_allclose(found[:2], [[*expected, 0, 0, 0], [0.7, 0.7, 0.7, 0, 0, 0]], atol=1e-6)


def test_c_grpos_search_numbers_what_it_finds():
    tools = judged.c_grpo().episodes.environment
    assert "as [1]" in tools.reset(Example("q", columns={"documents": ["red van", "blue box"]}))
    assert "[2] blue box" in tools.step({"content": "<search>box</search>"}).observation


def test_r1_rewards_formula():
    referee = Scripted(lambda text: [1, 1e-9] if "so" in inside("response", text) else [1e-9, 1])
    reward = reward_maker(METHODS["r1_reward"].settings["reward"], model=referee)()
    texts = ["<think>so</think>1", "<think>but</think>1", "<think>so</think>2", "<verdict>1</verdict>"]
    found = reward.of_text([Completion(Example("q", columns={"verdict": "1"}), text) for text in texts])
    np.testing.assert_allclose(found["reward"], [2, 1.5, 0.5, 1], atol=1e-6)
