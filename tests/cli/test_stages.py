"""One config that runs SFT, then PPO with a critic and an adaptive KL, then DAPO. Law 3 holds in each."""

import shutil

import chex
import jax
import pytest

from jaxrl_llm import UserError
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch import stages
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.trained import load_run
from jaxrl_llm.launch.training import train
from tests import tiny

CONFIG = """
def get_config():
    return dict(
        recipe="dapo", algorithm=dict(rounds=2, update_epochs=1), reward="tests.tiny:starts_odd",
        prompts_per_step=2, group_size=2, max_new_tokens=4, learning_rate=1e-2,
        eval_every=0, checkpoint_every=1, keep_checkpoints=9, speed=dict(narrowings=0),
        stages=[
            dict(recipe="sft", steps=2, prompts_per_step=4),
            dict(recipe="ppo", steps=2, kl_coef="adaptive_kl()", algorithm=dict(separate_critic=True, update_epochs=1)),
            dict(steps=2, learning_rate=1e-3, kl_coef=0.1),
        ],
    )
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("inputs"), num_hidden_layers=1)
    (folder / "three.py").write_text(CONFIG)
    return lambda **changes: load_config(str(folder / "three.py"), {"model.name": folder} | changes)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    directory = RunDirectory(tmp_path_factory.mktemp("unbroken"))
    return directory, jax.device_get(train(config(), directory.path))


def untimed(directory):
    return [
        {k: v for k, v in x.items() if not k.startswith(("time/", "compilations"))} for x in directory.metrics.read()
    ]


def test_what_a_stage_inherits(config):
    sft, ppo, dapo = stages.split(config())
    assert [(x.start, x.end, x.config.steps) for x in (sft, ppo, dapo)] == [(0, 2, 6), (2, 4, 6), (4, None, 6)]
    assert (sft.config.prompts_per_step, ppo.config.prompts_per_step, dapo.config.learning_rate) == (4, 2, 1e-3)
    assert (dict(sft.config.algorithm), dapo.config.algorithm.rounds) == ({}, 2)
    assert config(steps=9).steps == config(**{"stages.2.steps": 5}).steps == 9


@pytest.mark.slow
def test_each_stage_takes_over_the_weights_and_makes_them_its_reference(unbroken):
    metrics = unbroken[0].metrics.read()
    assert [(x["step"], x["stage"]) for x in metrics] == [(1, 0), (2, 0), (3, 1), (4, 1), (5, 2), (6, 2)]
    assert [[key in x for x in metrics[::2]] for key in ("nll", "grad_norm/critic", "refill/rounds")] == [
        [True, False, False],
        [False, True, False],
        [False, False, True],
    ]
    assert max(metrics[2]["kl"], metrics[4]["kl"]) < 1e-8 < metrics[3]["kl"]
    assert metrics[3]["kl/coefficient"] == pytest.approx(0.05 * 0.98)


@pytest.mark.cases(slow=["2"])
@pytest.mark.cases(slow=["2"])
@pytest.mark.parametrize("step", [1, 2, 3, 5])
def test_a_run_resumes_bit_for_bit_within_a_stage_and_between_two(config, unbroken, tmp_path, step):
    directory = RunDirectory(shutil.copytree(unbroken[0].path, tmp_path / "run"))
    for later in range(step + 1, 7):
        shutil.rmtree(directory.checkpoints / str(later))
    if step == 5:
        stages_start = jax.device_get(unbroken[1].models["reference"].params)
        shutil.move(directory.checkpoints / "5", tmp_path / "5")
        chex.assert_trees_all_equal(jax.device_get(load_run(directory.path)[1]), stages_start)
        shutil.move(tmp_path / "5", directory.checkpoints / "5")
    chex.assert_trees_all_equal(jax.device_get(train(config(), directory.path)), unbroken[1])
    assert untimed(directory) == untimed(unbroken[0])


@pytest.mark.slow
@pytest.mark.parametrize("key", ["stages.0.steps", "stages.1.learning_rate"])
def test_a_stage_cannot_change_on_resuming(config, unbroken, key):
    with pytest.raises(UserError, match=f"Cannot resume.*{key}"):
        train(config(**{key: 3}), unbroken[0].path)
