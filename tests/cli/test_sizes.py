"""A run sizes itself from its devices' memory, says what it chose, and repeats that when it resumes."""

import json
import re

import jax
import pytest

from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.parallel import capacity
from jaxrl_llm.runtime.collectors import Jitted

MIB = 2**20


@pytest.fixture
def train(command, model_folder, tmp_path, monkeypatch):
    def run(memory, **changes):
        monkeypatch.setitem(capacity._described, jax.devices()[0].device_kind, memory)
        config = {"model.name": model_folder, "data.task": "arithmetic", "speed.narrowings": 0}
        config |= dict(steps=1, prompts_per_step=8, group_size=16, max_new_tokens=200, eval_every=0) | changes
        return command("train", "grpo", f"--workdir={tmp_path}", *(f"--config.{k}={v}" for k, v in config.items()))

    return run


def printed_sizes(result):
    assert result.status == 0, result.err
    return dict(re.findall(r"speed\.(\w+)=(\w+)", re.search("Sizes.*", result.out + result.err)[0]))


@pytest.mark.slow
def test_the_sizes_are_printed_stored_and_kept_on_a_larger_device(train, tmp_path, monkeypatch):
    compilations, gather = [], Jitted.__call__

    def listen(event, seconds, fun_name="", **others):
        if event.endswith("backend_compile_duration"):
            compilations.append(fun_name)

    def noted_gather(*arguments):
        compilations.append("a rollout")
        return gather(*arguments)

    monkeypatch.setattr(Jitted, "__call__", noted_gather)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        first = printed_sizes(train(4 * MIB))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert [x for x in compilations if "learn" in x or x == "a rollout"] == ["jit(_learn)", "a rollout"]
    stored = json.loads((tmp_path / "run.json").read_text())["sizes"]["stages"][0]["speed"]
    assert first == {key: str(value) for key, value in stored.items()}
    assert stored["cache_tokens"] < 8 * 16 * 200, "the device's memory must be what limits the cache"

    assert printed_sizes(train(400 * MIB, steps=2)) == first
    assert [record["step"] for record in RunDirectory(tmp_path).metrics.read()] == [1, 2]


def test_a_run_that_cannot_fit_ends_before_it_samples(train, tmp_path):
    result = train(MIB // 16)
    assert result.status == 2
    assert re.search(r"does not fit.*largest consumers: .*To make it fit, set lora.rank", result.err)
    assert not (tmp_path / "metrics.jsonl").exists()
