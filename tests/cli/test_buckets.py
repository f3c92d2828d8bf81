"""Runs whose directory is a gs:// path, with a LoRA adapter, on a fake object store."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, unquote

import chex
import jax
import pytest

from jaxrl_llm.launch.trained import load_run
from tests import offline, tiny

RUN = "gs://bucket/runs/one"
REWARD = """
import os, pathlib
def digits(completions, **columns):
    if os.path.exists(flag := os.path.join(os.path.dirname(__file__), "usurp")):
        pathlib.Path(pathlib.Path(flag).read_text()).write_text("f" * 32)
    return [sum(map(str.isdigit, text)) for text in completions]
"""


@pytest.fixture
def in_cloud(tmp_path):
    (tmp_path / "bucket").mkdir()

    def run(*arguments, status=0):
        fake = [*offline.prefix(), sys.executable, "-m", "tests.fake_gcs", tmp_path / "bucket"]
        command = [*fake, sys.executable, "-m", "jaxrl_llm", *arguments]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_exports_and_yields_to_a_newer_one(in_cloud, command, model, model_folder, tmp_path):
    def stored(name):
        return tmp_path / "bucket" / quote(f"runs/one/{name}", safe="")

    def train(workdir, steps):
        config = dict(steps=steps, prompts_per_step=2, group_size=4, max_new_tokens=4, learning_rate=1e-2, eval_every=0)
        config |= dict(checkpoint_every=1, keep_checkpoints=1, reward=f"{tmp_path / 'reward.py'}:digits")
        config |= {"model.name": model_folder, "lora.rank": 2, "lora.targets": "q_proj,up_proj", "kl_coef": 0.1}
        return "train", "grpo", f"--workdir={workdir}", *(f"--config.{key}={value}" for key, value in config.items())

    (tmp_path / "reward.py").write_text(REWARD)
    assert command(*train(tmp_path / "local", 3)).status == 0
    in_cloud(*train(RUN, 1))
    assert "Resuming after step 1" in in_cloud(*train(RUN, 3))
    assert stored("samples.jsonl").read_text() == (tmp_path / "local" / "samples.jsonl").read_text()
    assert [json.loads(line)["step"] for line in stored("metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
    assert stored("reward.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "usurp").write_text(str(stored(".owner")))
    assert "has taken over" in in_cloud(*train(RUN, 4), status=2)
    names = [unquote(path.name).split("/") for path in (tmp_path / "bucket").iterdir()]
    assert {name[3] for name in names if name[2] == "checkpoints" and name[3]} == {"3"}
    assert ["frozen_models", "reference", "0", "params"] in [name[2:6] for name in names]

    in_cloud("export", RUN, tmp_path / "from_bucket")
    assert command("export", tmp_path / "local", tmp_path / "from_disk").status == 0
    policy, merged = tiny.load(tmp_path / "from_bucket")
    chex.assert_trees_all_equal(merged, tiny.load(tmp_path / "from_disk")[1])
    adapted, params, _ = load_run(tmp_path / "local", mesh=policy.mesh)
    chex.assert_trees_all_equal(adapted.split(params)[1], model[1])
    tokens = tiny.prompts([9]).tokens
    chex.assert_trees_all_close(jax.jit(policy)(merged, tokens), jax.jit(adapted)(params, tokens), atol=1e-4)
    assert tiny.relative_distance(merged, model[1]) > 1e-2

    assert command("export", tmp_path / "local", tmp_path / "adapter", "--adapter").status == 0
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["target_modules"]) == (
        str(model_folder),
        ["q_proj", "up_proj"],
    )


@pytest.mark.slow
def test_a_bucket_that_does_not_exist_is_one_message(in_cloud):
    output = in_cloud("train", "grpo", "--workdir=gs://missing/run", status=2)
    assert "error: Cannot read or write gs://missing/run" in output
    assert "Traceback" not in output
