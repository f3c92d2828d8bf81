"""Whole runs from the command line, and law 3: however a run is stopped, it resumes to the same bits."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import chex
import jax
import pytest

from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch.trained import load_run
from tests import tiny

STEPS = 8
REWARD = '''
import os, signal, sys
calls = 0

def die_within_the_save(event, arguments):
    """Orbax renames each item's folder once it is written, and the step's last of all."""
    if event == "os.rename" and "/6.orbax-checkpoint-tmp" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)

if os.environ.get("MISBEHAVE") == "save":
    sys.addaudithook(die_within_the_save)

def digits(prompts, completions, **columns):
    """Misbehaves as the environment says, on a given training step of this process."""
    global calls
    calls += len(completions) == 8
    action, _, when = os.environ.get("MISBEHAVE", "").partition("@")
    if when and calls == int(when) and len(completions) == 8:
        if action == "raise":
            raise KeyError("grader")
        os.kill(os.getpid(), getattr(signal, action))
    return [sum(map(str.isdigit, text)) / 3 for text in completions]
'''


@pytest.fixture(scope="module")
def arguments(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "reward.py").write_text(REWARD)
    (folder / "train.jsonl").write_text("".join(json.dumps({"question": "7" * n + "?"}) + "\n" for n in range(1, 6)))
    (folder / "eval.jsonl").write_text("".join(json.dumps({"question": f"{n}+"}) + "\n" for n in range(3)))
    config = {
        "model.name": model_folder,
        "data.path": folder / "train.jsonl",
        "data.eval_path": folder / "eval.jsonl",
        "reward": f"{folder / 'reward.py'}:digits",
        "mesh.fsdp": 2,
        "mesh.tensor": 2,
        **dict(steps=STEPS, prompts_per_step=2, group_size=4, max_new_tokens=6, learning_rate=3e-3, warmup_steps=4),
        **dict(kl_coef=0.1, length_penalty=0.1, checkpoint_every=2, eval_every=4, sample_groups=2),
        "reward_timeout": 0,  # So that the reward can signal the run's own process.
    }

    def arguments(workdir, **changes):
        return ["train", "grpo", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in (config | changes).items())]

    return arguments


def start(arguments, **environment):
    command = [sys.executable, "-m", "jaxrl_llm", *arguments]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, status):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == status, output
    return output


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    directory = RunDirectory(tmp_path_factory.mktemp("unbroken"))
    directory.output = finish(start([*arguments(directory.path), "--profile"]), 0)
    return directory


@pytest.fixture
def copy(unbroken, tmp_path):
    return RunDirectory(shutil.copytree(unbroken.path, tmp_path / "run"))


def weights(directory):
    return jax.device_get(load_run(directory.path)[1])


def assert_same_run(directory, unbroken):
    def untimed(records):
        return [{k: v for k, v in record.items() if not k.startswith(("time/", "compilations"))} for record in records]

    chex.assert_trees_all_equal(weights(directory), weights(unbroken))
    for log in ("metrics", "samples", "evaluations"):
        assert untimed(getattr(directory, log).read()) == untimed(getattr(unbroken, log).read())


def test_what_a_run_writes(unbroken):
    metrics, samples = unbroken.metrics.read(), unbroken.samples.read()
    assert [record["step"] for record in metrics] == list(range(1, STEPS + 1))
    for record in metrics:
        assert (
            min(record[key] for key in ("grad_norm", "length/mean", "time/step_s", "time/mfu", "time/tokens_per_s")) > 0
        )
        assert record["logprob_gap/max"] < 1e-3
        rewards = [sample["reward"] for sample in samples if sample["step"] == record["step"]]
        assert record["reward/mean"] == pytest.approx(sum(rewards) / 8, abs=1e-6)
    assert metrics[-1]["kl"] > 1e-3
    assert {"prompt", "completion"} <= samples[0].keys()
    assert [(record["step"], record["prompts"]) for record in unbroken.evaluations.read()] == [(0, 3), (4, 3), (8, 3)]
    assert sorted(path.name for path in unbroken.checkpoints.iterdir()) == ["6", "8"]
    assert b"reward/mean" in next(unbroken.tensorboard.iterdir()).read_bytes()
    assert unbroken.plot.read_bytes().startswith(b"\x89PNG")
    assert all(word in unbroken.output for word in ("ETA", "before", str(unbroken.plot), "stop ids [2, 3]"))


def test_the_profile_names_the_phases(unbroken):
    (trace,) = unbroken.profile.rglob("*.trace.json.gz")
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert {"step", "sample", "reward", "update"} <= names


def test_law_4_compilations_do_not_grow_with_steps(unbroken):
    counts = [record["compilations"] for record in unbroken.metrics.read()]
    assert counts == [counts[0]] * STEPS
    assert counts[0] > 0


def test_law_3_a_run_killed_between_saves_and_during_one_resumes_bit_for_bit(arguments, unbroken, tmp_path):
    directory = RunDirectory(tmp_path)
    finish(start(arguments(tmp_path), MISBEHAVE="SIGKILL@2"), -signal.SIGKILL)
    assert len(directory.metrics.read()) == 1

    finish(start(arguments(tmp_path), MISBEHAVE="save"), -signal.SIGKILL)
    assert any(directory.checkpoints.glob("6*tmp*")), "the kill must land within the save"
    assert not (directory.checkpoints / "6").exists()

    assert "Resuming after step 4" in finish(start(arguments(tmp_path)), 0)
    assert_same_run(directory, unbroken)


@pytest.mark.slow
def test_law_3_a_failing_reward_or_a_signal_loses_no_step(arguments, unbroken, tmp_path):
    output = finish(start(arguments(tmp_path), MISBEHAVE="raise@4"), 2)
    assert "digits' raised KeyError: 'grader' (" in output
    assert "Traceback" not in output
    output = finish(start(arguments(tmp_path), MISBEHAVE="SIGTERM@2"), 0)
    assert "Resuming after step 3" in output
    assert "Stopped after step 5" in output
    assert "Resuming after step 5" in finish(start(arguments(tmp_path)), 0)
    assert_same_run(RunDirectory(tmp_path), unbroken)


@pytest.mark.slow
def test_a_run_goes_on_with_more_steps_on_fewer_devices(arguments, copy):
    before = copy.metrics.read()
    changes = {"steps": STEPS + 1, "mesh.fsdp": 1, "mesh.tensor": 1, "eval_every": 0}
    finish(start(arguments(copy.path, **changes), JAX_NUM_CPU_DEVICES="1"), 0)
    *kept, added = copy.metrics.read()
    assert kept == before
    assert added["kl"] > 1e-3, "the reference must be the original model, not the checkpoint"


@pytest.mark.parametrize("key", ["learning_rate", "seed", "algorithm.clip_high", "data.path"])
def test_a_resume_that_changes_the_meaning_is_refused_by_key(command, arguments, unbroken, copy, tmp_path, key):
    (tmp_path / "other.jsonl").write_text('{"question": "1"}')
    result = command(*arguments(copy.path, **{key: tmp_path / "other.jsonl" if key == "data.path" else 1}))
    assert result.status == 2
    assert f"Cannot resume the run in {copy.path}" in result.err
    assert key in result.err
    assert copy.read_manifest() == unbroken.read_manifest()
    assert_same_run(copy, unbroken)


def test_a_directory_in_use_is_refused(arguments, copy):
    with copy.lock():
        assert "in use" in finish(start(arguments(copy.path)), 2)


def test_export_needs_only_the_run_directory(command, model, copy, tmp_path):
    manifest = copy.read_manifest()
    copy.write_manifest(manifest | {"config": manifest["config"] | {"model.name": str(tmp_path / "gone")}})
    assert command("export", copy.path, tmp_path / "out").status == 0
    exported = jax.device_get(tiny.load(tmp_path / "out")[1])
    chex.assert_trees_all_equal(exported, weights(copy))
    assert tiny.relative_distance(exported, model[1]) > 1e-3
    answers = [command("sample", source, "1?", "--max-new-tokens=6").out for source in (copy.path, tmp_path / "out")]
    assert answers[0] == answers[1] != ""


def test_a_damaged_checkpoint_is_named_and_left_alone(command, arguments, copy):
    for file in (copy.checkpoints / "8" / "params").rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    result = command(*arguments(copy.path, steps=STEPS + 1))
    assert result.status == 2
    assert f"Cannot read the checkpoint {copy.checkpoints / '8'}" in result.err
    assert len(copy.metrics.read()) == STEPS


@pytest.mark.slow
def test_file_order_held_out_rows_an_own_recipe_and_the_warnings(command, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": str(n), "answer": 12345}) + "\n" for n in range(100)))
    Path("mine.py").write_text(
        "import jaxrl_llm as jrl\n"
        "def recipe(offset=0.0):\n"
        "    return jrl.Algorithm(jrl.advantages.group_centred(), lambda outputs, batch: (offset, {}))"
    )
    config = {
        "model.name": model_folder,
        "data.path": "rows.jsonl",
        "data.shuffle": "false",
        "recipe": "mine.py:recipe",
    }
    config |= {"algorithm.offset": 2.5, "steps": 4, "prompts_per_step": 30, "group_size": 2, "max_new_tokens": 1}
    result = command("train", "grpo", *(f"--config.{key}={value}" for key, value in config.items()))
    directory = RunDirectory("runs/grpo")
    assert [sample["prompt"] for sample in directory.samples.read()[::2]] == ["0", "30", "60", "0"]
    assert [record["loss"] for record in directory.metrics.read()] == [2.5] * 4
    assert "The last 10 rows" in result.err
    assert "warning: Step 3: for 3 steps in a row, every group's rewards were all equal" in result.err
