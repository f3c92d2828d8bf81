import json
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl_llm import recipes
from jaxrl_llm.launch.config import default_config, flatten, load_config
from tests import tiny


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_help_and_import_do_not_load_jax():
    code = "import sys, jaxrl_llm.cli\ntry: jaxrl_llm.cli.main(['--help'])\nfinally: assert 'jax' not in sys.modules"
    assert "export" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_list(command):
    listed = json.loads(command("list", "--json").out)
    assert {"dapo", "dpo", "grpo", "quickstart", "qwen3_1_7b_v5e_8"} < {entry["name"] for entry in listed}
    assert {load_config(entry["name"]).recipe for entry in listed} == set(recipes.__all__) - {"Slots", "compose"}
    assert all(entry["family"] and entry["paper"] for entry in listed)
    assert "quickstart" in command("list").out


def test_data(command, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "q", "answer": "so\\n#### 3"}\n{"prompt": "p", "answer": 0}\n')
    expected = [{"prompt": "q", "answer": "3"}, {"prompt": "p", "answer": "0"}]
    assert lines(command("data", tmp_path / "a.jsonl").out) == expected


@pytest.mark.parametrize(
    ("reward", "expected"), [("math", [1, 0, None]), ("last_number", [1, 0, None]), ("scorer:tenth", [0.7, 0.1, 0.1])]
)
def test_score(command, tmp_path, monkeypatch, reward, expected):
    monkeypatch.chdir(tmp_path)
    Path("scorer.py").write_text("def tenth(prompts, completions, **_): return [len(c) / 10 for c in completions]")
    rows = [
        {"completion": "it is 3", "answer": 3},
        {"completion": "4", "answer": "3"},
        {"completion": "4", "answer": ""},
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [row["reward"] for row in lines(command("score", "--reward", reward, "a.jsonl").out)] == expected


def test_sample_ignores_the_folders_sampling_settings(command, model_folder):
    rows = lines(command("sample", model_folder, "1+1?", "2?", "--samples=4", "--max-new-tokens=8").out)
    assert [row["prompt"] for row in rows] == ["1+1?"] * 4 + ["2?"] * 4
    assert len({row["completion"] for row in rows}) > 4, "generation_config.json has top_k 1"


def test_a_config_file_sets_only_what_it_names(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config(): return dict(steps=7, data=dict(shuffle=False), temperature=2)")
    config = load_config(str(tmp_path / "mine.py"), {"steps": "1e3", "stop_ids": "4,5", "algorithm.clip_high": "0.28"})
    changed = {key: value for key, value in flatten(config).items() if flatten(default_config()).get(key) != value}
    assert changed == {
        "steps": 1000,
        "data.shuffle": False,
        "temperature": 2,
        "stop_ids": (4, 5),
        "algorithm.clip_high": "0.28",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train grop", "Did you mean 'grpo'?"),
        ("train nowhere.py", "There is no file nowhere.py"),
        ("train grpo --config.learning_rat=1", "Did you mean 'learning_rate'?"),
        ("train grpo --config.fsdp=1", "Did you mean 'mesh.fsdp'?"),
        ("train grpo --config.algorithm.clip_hi=1", "Did you mean 'algorithm.clip_high'?"),
        ("train grpo --config.steps=many", "'steps' must be a whole number"),
        ("train grpo --config.steps --config.seed=1", "--config.steps has no value"),
        ("train grpo --config.data.shuffle=maybe", "true or false"),
        ("train grpo --config.group_size=1", "at least 2"),
        ("train grpo --config.learning_rate=nan", "finite"),
        ("train grpo --config.algorithm.minibatches=3", "8 prompts a step cannot be split into 3"),
        ("train grpo --config.data.path=nowhere.jsonl", "There is no file nowhere.jsonl"),
        ("train grpo --config.data.path=unanswered.jsonl", "needs gold answers"),
        ("train grpo --config.reward=maths", "Did you mean 'math'?"),
        ("train grpo --config.reward=nowhere:f", "No module named 'nowhere'"),
        ("train grpo --config.reward=broken.py:f", "broken.py, line 1"),
        ("train grpo --config.reward=json:load_s", "Did you mean 'loads'?"),
        ("train grpo --config.reward=json:loads", "needs the argument 's'"),
        ("train grpo --config.reward=code", "needs the argument 'tests'"),
        ("train grpo --config.reward=math+formt", "Did you mean 'format'?"),
        ("train grpo --config.reward=qa(metric='F1')", "Unknown metric 'F1'"),
        ("train grpo --config.reward=qa(metrik='f1')", "Did you mean 'metric'?"),
        ("train grpo --config.reward=matches", "needs pattern"),
        ("train grpo --config.reward=matches('(')", "Cannot compile the pattern"),
        ("train grpo --config.reward=3", "is not a reward"),
        ("train grpo --config.reward=sql", "There is no database"),
        ("train grpo --config.reward=routed({a:math})", "no reward is routed to the data_source 'None'"),
        ("train grpo --config.data.task=sodoku", "Did you mean 'sudoku'?"),
        ("train grpo --config.data.difficulty=0", "from 1 to 20"),
        ("train co_reward --config.prompts_per_step=3", "data.bundle is 2"),
        ("train co_reward --config.data.path=shown.jsonl", "line 1: this method needs the question in other words"),
        ("train grpo --config.model.name=./nowhere", "There is no model folder"),
        ("train grpo --config.model.name=other", "unsupported type 'gpt2'"),
        ("train grpo --config.model.dtype=float16", "Did you mean 'bfloat16'?"),
        ("train grpo --config.mesh.fsdp=3", "JAX has 4"),
        ("train grpo --config.speed.microbatch_tokens=8", "cannot hold"),
        ("train grpo --config.stop_ids=99", "stop id 99"),
        ("train grpo --workdir=broken.py", "is a file"),
        ("train grpo --steps=3", "unrecognized arguments"),
        ("train grpo --workdir=s3://bucket/run", "neither a local nor a gs://"),
        ("train grpo --config.speed.remat=true", "Unknown speed.remat"),
        ("train grpo --config.speed.kernels=fast", "Unknown speed.kernels"),
        ("train grpo --config.lora.targets=q_proj", "lora.rank is 0"),
        ("train grpo --config.lora.rank=2 --config.lora.targets=qproj", "Did you mean 'q_proj'?"),
        ("train grpo --processes=2", "together, or none"),
        ("train grpo --config.algorithm.advantage=leave_one_ot", "Did you mean 'leave_one_out'?"),
        ("train grpo --config.algorithm.advantage=gae(", "Cannot read the config key 'algorithm.advantage'"),
        ("train grpo --config.algorithm.surrogate=clip(lo=1)", "unexpected keyword argument 'lo'"),
        ("train grpo --config.algorithm.loss=dpo.__globals__", "is not a part, a call or a constant"),
        ("train grpo --config.algorithm.loss=open('x','w')", "Unknown part 'open'"),
        ("train grpo --config.algorithm.ratio=clip", "meant as the surrogate"),
        ("train grpo --config.algorithm.ratio=3", "must be a function"),
        ("train grpo --config.algorithm.examples=3", "must be a function"),
        ("train grpo --config.algorithm.kl_coef=1", "Did you mean 'kl_coef'?"),
        ("train grpo --config.kl_coef=-1", "0 or more"),
        ("train grpo --config.kl_coef=1e999", "finite"),
        ("train sapo --config.algorithm.clip_high=0.3", "would be ignored"),
        ("train nsr --config.length_penalty=0.1", "the shaping would do nothing"),
        ("train pass_at_k --config.group_size=3", "at least 4"),
        ("train grpo --config.models.teacher=model", "no model but the policy"),
        ("train ppo --config.models.referee=model", "Did you mean 'models.reference'?"),
        ("train sft --config.data.path=unanswered.jsonl", "no row has one"),
        ("train sft --config.data.max_response_tokens=3", "Raise data.max_response_tokens"),
        ("train dpo --config.data.path=shown.jsonl", "no row has 2"),
        ("train mpo_two_stage --config.data.path=shown.jsonl", "In stage 0: shown.jsonl, line 1: a response has no"),
        ("train grpo --config.stages=sft", "list of dictionaries"),
        ("train grpo --config.stages.0.recipe=sft --config.stages.1.recipe=grpo", "Set stages.0.steps"),
        ("train grpo --config.stages.0.steps=1 --config.stages.2.steps=1", "Stage 1 sets nothing"),
        ("train grpo --config.stages.0.steps=1 --config.stages.1.group_size=1", "In stage 1: group_size is 1"),
        ("train grpo --config.stages.0.stepz=1", "Did you mean 'stages.0.steps'?"),
        ("train grpo --config.stages.0.lora.rank=1", "the same for a whole run"),
        ("train grpo --config.stages.0.recipe=sft --config.kl_coef=0.1", "would be ignored"),
        ("merge model --output=out", "two models or more"),
        ("merge model model --output=out --weights 1", "2 models, but 1 weights"),
        ("merge model model --output=out --lines 0 1", "Give the base"),
        ("plan grpo", "names no slice"),
        ("plan grpo --topology=v5e-12", "no slice 'v5e-12'"),
        ("export . out", "is not a run"),
        ("data .", "is a folder"),
        ("score --reward length unanswered.jsonl", "reads tokens"),
        ("score --reward math unanswered.jsonl", "line 1: there is no text under 'completion'"),
    ],
)
def test_a_mistake_is_one_message_before_any_weight_is_read(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tiny.write_model(Path("model")) / "model.safetensors").unlink()
    tiny.write_model(Path("other"), model_type="gpt2")
    Path("unanswered.jsonl").write_text('{"prompt": "1"}')
    Path("shown.jsonl").write_text('{"prompt": "1", "completion": "2", "answer": 2}')
    Path("broken.py").write_text("1 / 0")
    words = arguments.split()
    result = command(
        *words[:2], *["--config.model.name=model", "--config.eval_every=0"] * (words[0] == "train"), *words[2:]
    )
    assert (result.status, result.out) == (2, "")
    (error,) = [line for line in result.err.splitlines() if ".jsonl: prompt from 'prompt'" not in line]
    assert error.startswith("error: ")
    assert message in error
