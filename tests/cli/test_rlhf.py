"""Runs in which a model besides the policy learns: before it, as in RLHF, or beside it. Law 3 holds for each."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest

from jaxrl_llm import UserError, rewards
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.data import read_examples
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.trained import export_run, load_run
from jaxrl_llm.launch.training import train
from tests import tiny
from tests.cli.test_stages import untimed

SMALL = {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 6, "learning_rate": 1e-2, "speed.narrowings": 0}
SMALL |= {"eval_every": 0, "checkpoint_every": 1, "keep_checkpoints": 9}


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with pytest.MonkeyPatch.context() as patch:
        tiny.train_on_one_device(patch)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With pairs in which the answer with a full stop wins."""
    folder = tiny.write_model(tmp_path_factory.mktemp("inputs"), num_hidden_layers=1)
    rows = [{"question": f"{n} + 1?", "chosen": f"{n + 1}.", "rejected": f"{n + 1}?"} for n in range(30)]
    for name, part in {"train": rows[:24], "held": rows[24:]}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    return folder


@pytest.fixture(scope="module")
def config(folder):
    data = {"model.name": folder, "data.path": folder / "train.jsonl", "lora.rank": 2, "algorithm.update_epochs": 1}
    steps = {"steps": 5, "stages.0.steps": 1, "stages.1.steps": 2, "stages.1.learning_rate": 1e-2}
    held = {"stages.1.eval_every": 1, "stages.1.data.eval_path": folder / "held.jsonl"}
    return load_config("rlhf", SMALL | data | steps | held)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    directory = RunDirectory(tmp_path_factory.mktemp("unbroken"))
    return directory, jax.device_get(train(config, directory.path))


def rewound(directory, step, target):
    copy = RunDirectory(shutil.copytree(directory.path, target))
    for path in copy.checkpoints.iterdir():
        if path.name.isdigit() and int(path.name) > step:
            shutil.rmtree(path)
    return copy


@pytest.mark.slow
def test_the_reward_model_learns_while_the_policy_rests_and_then_rewards_it(unbroken, tmp_path):
    directory, state = unbroken
    evaluations = directory.evaluations.read()
    assert [(x["step"], x["pairs/count"], x["prompts"]) for x in evaluations] == [(1, 6, 6), (2, 6, 6), (3, 6, 6)]
    assert (evaluations[0]["accuracy"], evaluations[-1]["accuracy"]) == (0.5, 1)
    after_sft, after_pairs = (rewound(directory, step, tmp_path / str(step)).path for step in (1, 3))
    chex.assert_trees_all_equal(load_run(after_sft)[1], load_run(after_pairs)[1])
    scorer, weights, _ = load_run(after_pairs, model="reward_model")
    chex.assert_trees_all_equal(jax.device_get(scorer.split(weights)[0]), state.models["reward_model"].params)
    assert [x["stage"] for x in directory.metrics.read()] == [0, 1, 1, 2, 2]
    assert directory.metrics.read()[3]["reward/std"] > 0
    with pytest.raises(UserError, match="a stage without the model"):
        load_run(after_sft, model="reward_model")


@pytest.mark.slow
def test_the_exported_reward_model_gives_the_rewards_that_ppo_got(unbroken, folder, tmp_path):
    export_run(unbroken[0].path, tmp_path / "out", model="reward_model")
    examples = {x.prompt: x for x in read_examples(folder / "train.jsonl")}
    samples = [x for x in unbroken[0].samples.read() if x["step"] > 3 and len(x["completion"]) == 6]
    completions = [rewards.Completion(examples[x["prompt"]], x["completion"]) for x in samples]
    assert len(samples) > 1
    found = rewards.reward_model(None, tmp_path / "out").of_text(completions)["reward"]
    np.testing.assert_allclose(found, [x["reward"] for x in samples], atol=1e-5)


@pytest.mark.cases(slow=["2"])
@pytest.mark.cases(slow=["2"])
@pytest.mark.parametrize("step", [2, 4])
def test_rlhf_resumes_bit_for_bit(config, unbroken, tmp_path, step):
    directory = rewound(unbroken[0], step, tmp_path / "run")
    chex.assert_trees_all_equal(jax.device_get(train(config, directory.path)), unbroken[1])
    assert untimed(directory) == untimed(unbroken[0])


@pytest.mark.slow
def test_frozen_models_are_written_once_and_keep_the_float32_weights_that_were_trained(folder, tmp_path):
    """In bfloat16, the reward model rests while DPO trains the policy, and learns again afterwards."""
    stages = [{"recipe": "reward_model", "steps": 1}, {"recipe": "dpo", "steps": 2}]
    stages.append({"recipe": "reward_model", "steps": 1, "learning_rate": 0.0})
    settings = SMALL | {"model.name": folder, "model.dtype": "bfloat16", "data.path": folder / "train.jsonl"}
    directory = RunDirectory(tmp_path / "run")

    def run(directory, steps, keep=9):
        config = load_config("grpo", settings | {"stages": stages, "keep_checkpoints": keep})
        config.steps = steps
        return jax.device_get(train(config, directory.path))

    def saved(directory, model, step):
        return jax.device_get(load_run(directory.checkpoints / str(step), model=model)[1])

    def written(directory):
        return sorted(f"{path.parent.name}/{path.name}" for path in directory.frozen_models.glob("*/*"))

    unbroken = run(directory, 3)
    matrices = [x for x in jax.tree.leaves(unbroken.models) if x.ndim == 2 and len(x) > 1]
    assert {x.dtype.name for x in matrices} == {"bfloat16"}
    assert written(directory) == ["reference/1", "reward_model/1"]
    assert [path.parent.name for path in directory.checkpoints.glob("*/model_*")] == ["1"]
    policy = saved(directory, "policy", 1)
    scorer = saved(directory, "reward_model", 1)

    resumed = rewound(directory, 2, tmp_path / "resumed")
    chex.assert_trees_all_equal(run(resumed, 3, keep=1), unbroken)
    assert written(resumed) == written(directory)
    chex.assert_trees_all_equal(saved(resumed, "reference", 3), policy)
    chex.assert_trees_all_equal(saved(resumed, "reward_model", 3), scorer)
    chex.assert_trees_all_equal(run(resumed, 4, keep=1).models["reward_model"].params, scorer)
    assert written(resumed) == []

    shutil.rmtree(directory.frozen_models)
    with pytest.raises(UserError, match="'reference' are missing from"):
        saved(directory, "reference", 3)


@pytest.mark.cases(slow=["prime-implicit_prm"])
@pytest.mark.cases(slow=["prime-implicit_prm"])
@pytest.mark.parametrize(("name", "model"), [("prime", "implicit_prm"), ("cooper", "reward_model")])
def test_models_that_learn_together_resume_bit_for_bit(folder, tmp_path, name, model):
    config = load_config(
        name, SMALL | {"model.name": folder, "stages": [], "steps": 3, "reward": "tests.tiny:starts_odd"}
    )
    expected, directory = jax.device_get(train(config, tmp_path / "unbroken")), RunDirectory(tmp_path / "unbroken")
    assert all(x[f"grad_norm/{model}"] > 0 and x["grad_norm"] > 0 for x in directory.metrics.read()[1:])
    resumed = rewound(directory, 1, tmp_path / "run")
    chex.assert_trees_all_equal(jax.device_get(train(config, resumed.path)), expected)
    assert untimed(resumed) == untimed(directory)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("grpo", {"reward": "reward_model"}, "has not learned to score"),
        ("prof", {"stages": [], "models.prm": None, "group_size": 8, "reward": "zero"}, "has not learned to score"),
        (
            "rlhf",
            {"stages": [{"recipe": "reward_model", "steps": 1}, {"recipe": "armorm", "steps": 1}, {}]},
            "In stage 1.*with other heads",
        ),
        ("prm", {}, "needs a label for each step"),
        ("reference_reward_model", {}, "line 1.*has no 'answer'"),
    ],
)
def test_mistakes(folder, tmp_path, name, changes, message):
    changes = {key: folder if value is None else value for key, value in changes.items()}
    with pytest.raises(UserError, match=message):
        train(
            load_config(name, SMALL | {"model.name": folder, "data.path": folder / "train.jsonl"} | changes), tmp_path
        )
