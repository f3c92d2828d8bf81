"""A curriculum and partial rollouts across a checkpoint."""

import collections

import jax
import numpy as np
import pytest

from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.training import train
from jaxrl_llm.runtime.prompts import ByCurriculum
from jaxrl_llm.runtime.updaters import Local
from tests import tiny

SETTINGS = {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "eval_every": 0, "sample_groups": 2}
SETTINGS |= {"speed.narrowings": 0, "learning_rate": 1e-2, "reward": "own('tests.tiny:starts_odd')"}
SETTINGS |= {
    "algorithm.strategy": "partial_rollouts(2)",
    "algorithm.importance_cap": 2.0,
    "stop_ids": (4, 5, 6, 7, 8, 9),
}


@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits_and_trains_on_each_drawn_prompt_once(tmp_path, monkeypatch):
    lessons, learn, drawn, trained, ages = ByCurriculum.at, Local.__call__, [], [], set()

    def watched_lessons(self, state):
        drawn.extend((found := lessons(self, state)).prompts(int(state.draws)).ids.tolist())
        return found

    def watched_learn(self, state, pool):
        trained.extend(pool.rollout.prompts.ids[pool.filled].tolist())
        ages.update((int(state.step) - pool.rollout.version[pool.rollout.written]).tolist())
        return learn(self, state, pool)

    def run(name, steps):
        return train(load_config("sec", SETTINGS | {"model.name": folder, "steps": steps}), tmp_path / name)

    tiny.train_on_one_device(monkeypatch)
    folder = tiny.write_model(tmp_path / "model", num_hidden_layers=1)
    whole = run("whole", 5)
    monkeypatch.setattr(ByCurriculum, "at", watched_lessons)
    monkeypatch.setattr(Local, "__call__", watched_learn)
    run("broken", 2)
    resumed = run("broken", 5)
    jax.tree.map(np.testing.assert_array_equal, whole, resumed)
    assert np.any(whole.memory["curriculum"]) and ages >= {0, 1}
    assert RunDirectory(tmp_path / "whole").samples.read() == RunDirectory(tmp_path / "broken").samples.read()
    waiting = np.asarray(resumed.memory["strategy"]).tobytes().count(b'"]')
    assert not collections.Counter(trained) - collections.Counter(drawn)
    assert len(drawn) == 10 == len(trained) + waiting and waiting > 0
