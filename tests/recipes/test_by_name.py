"""Every method's config builds, and takes two steps on the built-in task and one device.

Each compiles its own programs, so unless ALL=1 only one method of each mechanism takes the steps. Those must end as
they did in release 76adbda. Remove a method's record only when its old result was wrong.
"""

import json
import math
import os
from pathlib import Path

import pytest
from jaxrl_llm.configs.methods import families

from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch import reward_config, sources, stages
from jaxrl_llm.launch.algorithms import make_algorithm
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.training import train
from tests import sketches, tiny

FAMILIES = families()
NAMES = [name for methods in FAMILIES.values() for name in methods]
# One for each kind of data, model, state, reward and strategy.
RECORDS = (Path(__file__).parents[1] / "fixtures" / "released_steps.jsonl").read_text().splitlines()
RELEASED = {record["name"]: record for record in map(json.loads, RECORDS)}
SMALL = {"steps": 2, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "eval_every": 0}
SMALL |= {"speed.narrowings": 0, "learning_rate": 1e-2, "sample_groups": 2}
ODD = "own('tests.tiny:starts_odd')"
RARE = "own('tests.tiny:starts_rarely')"
EPISODES = {"max_new_tokens": 32, "algorithm.max_observation_tokens": 4}
# So that two steps of a random model reach what a method does only now and then.
SOONER = {
    "acre": {"reward": "multiple_choice + own('tests.tiny:starts_odd')"},
    "co_reward": {"group_size": 16, "max_new_tokens": 2},
    "amft": {"algorithm.every": 1},
    "iterative_dpo": {"algorithm.iteration": 1},
    "mpo_two_stage": {"stages.0.steps": 1},
    "prorl": {"algorithm.reset_every": 1},
    "pama": {"algorithm.objectives": "['length']", "prompts_per_step": 4},
    "pass_at_k": {"algorithm.k": 2},
    "relift": {"algorithm.buffer": 1},
    "tool_star": {"algorithm.transforms": "relative_length"},
    "rlhf": {"stages.0.steps": 1, "stages.1.steps": 1},  # tests/cli/test_rlhf.py goes on to PPO.
    "ssb": {"prompts_per_step": 8},
    "cooper": {"stages.0.steps": 1},
    "pf_ppo": {"stages.0.steps": 1},
    "prof": {"algorithm.keep": 2},
    "reward_ensemble": {"algorithm.members": 2},
    "absolute_zero": {"algorithm.transforms": "relative_length"},
    "archer": {"algorithm.warm_up": 0},
    "brpo": {"prompts_per_step": 4},
    "sweet_rl": {"algorithm.candidates": 4},
    "tango": {"algorithm.tries": 2},
    "adcl": {"algorithm.pool": 4, "algorithm.blocks": 2},
    "agent_rlvr": {"reward": RARE, "algorithm.max_turns": 2, "algorithm.hint": "written_review(max_tokens=4)"},
    "arpo": {"reward": ODD, "algorithm.max_turns": 2},
    "dars": {"algorithm.most": 8},
    "drive": {"stages.0.steps": 1, "stages.1.group_size": 4, "algorithm.pool": 4, "algorithm.fewest": 2},
    "egsr": {"reward": RARE},
    "ghpo": {"reward": RARE},
    "guide": {"reward": RARE, "algorithm.hint": "written_hint(max_tokens=4)"},
    "rest_rl": {"algorithm.separator": "", "algorithm.most": 1},
    "rorecomp": {"algorithm.share": 0.5},
    "saturn": {"data.difficulty": 2, "algorithm.prompts": 2},
    "asearcher": {"reward": ODD},
}
SOONER |= {name: {"stages.0.steps": 1} for name in FAMILIES["application"] if load_config(name).stages}
SOONER["acereason"] = {"stages": [{"steps": 1}, {"data.task": "programs", "max_new_tokens": 8}]}
SOONER["erank"] |= {"prompts_per_step": 4}
# With a process reward model that is given, both steps are the method's own. `pav` trains one first.
WITH_PRM = ("annealed_mix", "clip_delta", "fapo", "prof", "renorm", "trust_grpo")
SOONER["pav"] = {"stages.0.steps": 1}
# The tiny model writes no tags, so where only those are rewarded, something else must vary.
TAGGED = (
    *FAMILIES["agent"],
    *FAMILIES["application"],
    "framethinker",
    "mm_upt",
    "v_triune",
    "vision_r1",
    "c_grpo",
    "deepseek_grm",
    "j1",
    "r1_reward",
    "rubric_anchors",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.mark.parametrize("name", NAMES)
def test_every_stage_has_its_algorithm_and_its_rewards(name):
    for stage in stages.split(load_config(name)):
        assert make_algorithm(stage.config)
        assert all(map(callable, reward_config.reward_makers(stage.config, reward_config.make_task(stage.config))))


@pytest.mark.parametrize("name", NAMES if os.environ.get("ALL") else sorted(RELEASED))
def test_two_steps(name, folder, model_folder, seeing_folders, tmp_path, monkeypatch, request):
    if name in ("artist", "retool", "tool_star", "absolute_zero", "cleaner", "acereason"):
        request.getfixturevalue("bubblewrap")
    monkeypatch.setattr(sources, "_GENERATED", 64)
    tiny.train_on_one_device(monkeypatch)
    models = {"model.name": folder} | (EPISODES if make_algorithm(load_config(name)).episodes else {})
    models |= {"models.teacher": model_folder} if "distillation" in name else {}
    if "VLM" in load_config(name).model.name:
        models |= {"model.name": seeing_folders["idefics3"], "model.image_size": 8}
    if name in WITH_PRM:
        models |= {"stages": [], "models.prm": tiny.write_reward_model(tmp_path / "prm")}
    # The tiny model gets no sum right, so a task that it sometimes does takes the checker's place.
    reward = {"reward": load_config(name).reward.replace("auto", ODD) + f" + 0.5 * {ODD}" * (name in TAGGED)}
    state = train(load_config(name, SMALL | models | reward | SOONER.get(name, {})), tmp_path)
    metrics = RunDirectory(tmp_path).metrics.read()
    assert [record["step"] for record in metrics] == [1, 2]
    assert {record["step"] for record in RunDirectory(tmp_path).samples.read()} == {1, 2}
    for record in metrics:
        absent = [key.replace("/count", "/reward") for key in record if key.endswith("/count") and not record[key]]
        assert all(math.isfinite(value) for key, value in record.items() if key not in absent), record
        assert record["update/rejected"] == record["reward/unscored"] == 0
        assert record["logprob_gap/max"] < 1e-3 or (name in FAMILIES["systems"] and record["staleness/max"] == 1)
    assert max(record["grad_norm"] for record in metrics) > 0
    if name in RELEASED:
        sketches.assert_matches(sketches.summary(state, metrics), RELEASED[name])
