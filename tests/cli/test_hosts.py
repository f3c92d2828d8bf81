"""Two processes of two devices each, joined by `jax.distributed` on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.trained import load_run
from jaxrl_llm.launch.training import train
from jaxrl_llm.parallel.hosts import HEARTBEAT_SECONDS
from tests import tiny

STEPS = 4
REWARD = '''
import json, os, signal, jax
calls = 0

def digits(prompts, completions, **columns):
    """On the second host, misbehaves as the environment says, on a given call."""
    global calls
    calls += 1
    if folder := os.environ.get("SCORED"):
        with open(f"{folder}/{jax.process_index()}.jsonl", "a") as file:
            file.write(json.dumps(list(zip(prompts, completions))) + "\\n")
    action, _, when = os.environ.get("MISBEHAVE", "@").partition("@")
    if jax.process_index() == 1 and str(calls) == when:
        if action == "raise":
            raise KeyError("grader")
        os.kill(os.getpid(), getattr(signal, action))
    return [sum(map(str.isdigit, text)) * len(prompt) for prompt, text in zip(prompts, completions)]
'''


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def run_pair(command_for, **environment):
    """Runs `command_for(address, host)` twice, and returns when both have ended."""
    address, environment = free_address(), os.environ | {"JAX_NUM_CPU_DEVICES": "2"} | environment
    options = dict(env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    first, second = (subprocess.Popen([sys.executable, *command_for(address, host)], **options) for host in range(2))
    try:
        later = second.communicate(timeout=400)[0]
        outputs = first.communicate(timeout=2 * HEARTBEAT_SECONDS)[0], later
    finally:
        first.kill()
        second.kill()
    return SimpleNamespace(statuses=(first.returncode, second.returncode), outputs=outputs)


def train_pair(config, workdir, changes=(), **environment):
    def command(address, host):
        flags = [
            f"--config.{key}={value}".replace("HOST", str(host)) for key, value in (config | dict(changes)).items()
        ]
        joining = [f"--coordinator={address}", "--processes=2", f"--process-id={host}"]
        return ["-m", "jaxrl_llm", "train", "grpo", f"--workdir={workdir}".replace("HOST", str(host)), *flags, *joining]

    return run_pair(command, **environment)


@pytest.fixture(scope="module")
def config(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "reward.py").write_text(REWARD)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": "7" * n + "?"}) + "\n" for n in range(1, 6)))
    return {
        "model.name": model_folder,
        "data.path": folder / "rows.jsonl",
        "reward": f"{folder / 'reward.py'}:digits",
        "reward_timeout": 0,  # So that the reward knows its host, and can signal it.
        "mesh.tensor": 2,
        "mesh.sampling_tensor": 4,
        **dict(steps=STEPS, prompts_per_step=3, group_size=4, max_new_tokens=6, learning_rate=1e-3, kl_coef=0.1),
        **dict(checkpoint_every=1, eval_every=0, sample_groups=3),
    }


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    directory, scored = RunDirectory(tmp_path_factory.mktemp("pair")), tmp_path_factory.mktemp("scored")
    result = train_pair(config, directory.path, {"eval_every": STEPS}, SCORED=str(scored))
    assert result.statuses == (0, 0), result.outputs
    return SimpleNamespace(directory=directory, scored=scored, outputs=result.outputs)


@pytest.mark.slow
def test_two_hosts_give_the_tokens_loss_and_gradients_of_one(config, unbroken, tmp_path):
    """The second half also resumes the pair's run in one process, on another mesh."""
    alone, pair = (
        RunDirectory(tmp_path / "alone"),
        RunDirectory(shutil.copytree(unbroken.directory.path, tmp_path / "b")),
    )
    settings = load_config("grpo", config | {"mesh.tensor": 1, "mesh.sampling_tensor": 0, "steps": STEPS + 1})
    expected, found = (train(settings, directory.path) for directory in (alone, pair))
    assert pair.samples.read() == alone.samples.read()
    for key in ("step", "loss", "grad_norm", "reward/mean"):
        np.testing.assert_allclose(*([record[key] for record in x.metrics.read()] for x in (pair, alone)), 1e-4, 1e-6)
    assert tiny.relative_distance(found.opt_state[1][0].mu, expected.opt_state[1][0].mu) < 1e-4


@pytest.mark.slow
def test_each_row_is_scored_once_and_one_host_talks(unbroken):
    scored = [list(map(json.loads, (unbroken.scored / f"{host}.jsonl").read_text().splitlines())) for host in range(2)]
    samples = unbroken.directory.samples.read()
    for step in range(1, STEPS + 1):  # The first call was the evaluation.
        rows = [[sample["prompt"], sample["completion"]] for sample in samples if sample["step"] == step]
        assert (scored[0][step], scored[1][step]) == (rows[:4] + rows[8:], rows[4:8])
    assert [record["step"] for record in unbroken.directory.evaluations.read()] == [0, STEPS]
    assert len({record["compilations"] for record in unbroken.directory.metrics.read()}) == 1
    assert ["step 1/4" in output for output in unbroken.outputs] == [True, False]


@pytest.mark.slow
def test_law_3_a_dead_host_a_signal_and_a_failing_reward_lose_nothing(config, unbroken, tmp_path):
    killed = train_pair(config, tmp_path, MISBEHAVE="SIGKILL@3")
    assert killed.statuses[1] == -signal.SIGKILL
    assert killed.statuses[0] != 0
    assert "If another host has died" in killed.outputs[0], killed.outputs[0]
    saved = load_run(tmp_path)[2]

    stopped = train_pair(config, tmp_path, {"checkpoint_every": 0}, MISBEHAVE=f"SIGTERM@{3 - saved}")
    assert stopped.statuses == (0, 0), stopped.outputs
    assert "Stopped after step 3" in stopped.outputs[0]

    failed = train_pair(config, tmp_path, {"checkpoint_every": 0, "steps": 9}, MISBEHAVE="raise@2")
    assert failed.statuses == (2, 2), failed.outputs
    assert all("error: Host 1, while scoring" in output and "Traceback" not in output for output in failed.outputs)
    chex.assert_trees_all_equal(*(jax.device_get(load_run(x)[1:]) for x in (tmp_path, unbroken.directory.path)))
    assert RunDirectory(tmp_path).samples.read() == unbroken.directory.samples.read()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workdir", "changes", "message"), [("HOST", {}, "not see the same folder"), ("run", {"seed": "HOST"}, "differ in")]
)
def test_hosts_that_are_not_in_the_same_run_are_told_so(config, tmp_path, workdir, changes, message):
    result = train_pair(config, tmp_path / workdir, changes)
    assert result.statuses == (2, 2)
    assert all(message in output for output in result.outputs), result.outputs


@pytest.mark.repeated
def test_branching_episodes_of_different_lengths_run_across_hosts_and_resume_as_on_one(config, tmp_path):
    """Observations are long enough that the hosts need a second round to exchange them."""
    (tmp_path / "game.py").write_text(
        "import random, time, jax\nfrom jaxrl_llm.rollout import Environment, Feedback\n"
        "class Game(Environment):\n    stops = tuple('0123456789')\n"
        "    def reset(self, example):\n        self.left = len(example.prompt) - 1\n        return example.prompt\n"
        "    def step(self, message):\n        self.left -= 1\n        time.sleep(random.random() / 20)\n"
        "        return Feedback('+' * (3 if self.left else 3000), len(message['content']), self.left < 0)\n"
        "game = Game()\n"
        "from jaxrl_llm.strategies import strategy\n@strategy()\ndef late(game):\n"
        "    begun = game.play(game.starts, until=lambda episode: True)\n"
        "    assert game.map(lambda x: x.row, begun) == [x.row for x in begun]\n"
        "    return game.groups(begun, scored=True)\n"
    )
    config = config | {"algorithm.environment": f"{tmp_path}/game.py:game", "algorithm.max_observation_tokens": 3000}
    config |= {"reward": "zero", "max_new_tokens": 40, "steps": 2}
    config |= {"algorithm.strategy": f"{tmp_path}/game.py:late"}
    result = train_pair(config, tmp_path / "pair")
    assert result.statuses == (0, 0), result.outputs
    alone = load_config("grpo", config | {"mesh.tensor": 1, "mesh.sampling_tensor": 0})
    whole = jax.device_get(train(alone, tmp_path / "alone"))
    samples, expected = (RunDirectory(tmp_path / name).samples.read() for name in ("pair", "alone"))
    assert samples == expected
    assert len({sample["completion"].count("+++") for sample in samples}) > 2
    shutil.rmtree(tmp_path / "alone" / "checkpoints" / "2")
    chex.assert_trees_all_equal(jax.device_get(train(alone, tmp_path / "alone")), whole)


@pytest.mark.slow
def test_sharded_weights_export_and_a_stuck_host_ends_the_wait_with_its_phase(model, model_folder, tmp_path):
    script = f"""
import os, sys, time
from jaxrl_llm import models
from jaxrl_llm.parallel import hosts
hosts.connect(sys.argv[1], 2, int(sys.argv[2]))
models.export(*models.load({str(model_folder)!r}), {str(tmp_path / "out")!r})
hosts._timeout_s = 1
with hosts.together("scoring"):
    if not hosts.is_leader():
        time.sleep(5)
        os._exit(0)
"""
    result = run_pair(lambda address, host: ["-c", script, address, str(host)])
    assert result.statuses[0] == 1
    assert "waited 1 s for another that is still scoring" in result.outputs[0], result.outputs
    chex.assert_trees_all_equal(tiny.load(tmp_path / "out")[1], model[1])
