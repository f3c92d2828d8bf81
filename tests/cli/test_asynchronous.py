"""A sampler that runs ahead of the trainer, and models that are kept apart from it."""

import json
import signal
import threading

import chex
import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl_llm import UserError, parallel, rewards
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.trained import load_run
from jaxrl_llm.launch.training import train
from jaxrl_llm.train.loop import Watcher
from tests import tiny
from tests.cli.test_hosts import REWARD, train_pair
from tests.cli.test_rlhf import rewound
from tests.cli.test_stages import untimed

calls = {"hook": None}


def scored(completions, completion_ids, trainer_state, **columns):
    if calls["hook"]:
        calls["hook"](trainer_state.global_step)
    return [ids[0] % 2 for ids in completion_ids]


host_reward = rewards.host(scored)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("inputs"), num_hidden_layers=1)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"{n}?"}) + "\n" for n in range(100, 190)))
    return {
        "model.name": folder,
        "data.path": folder / "rows.jsonl",
        "data.shuffle": False,
        "reward": "tests.cli.test_asynchronous:host_reward",
        "algorithm.importance_cap": 2,
        "speed.narrowings": 0,
        **dict(steps=5, prompts_per_step=2, group_size=4, max_new_tokens=6, learning_rate=1e-2),
        **dict(checkpoint_every=1, keep_checkpoints=9, eval_every=0, sample_groups=2),
    }


@pytest.fixture
def run(settings, tmp_path, monkeypatch):
    """The trainer has one device, however many the other places leave."""
    tiny.train_on_one_device(monkeypatch)
    monkeypatch.setitem(calls, "hook", None)

    def run(name, changes=(), recipe="grpo", watcher=None):
        state = train(load_config(recipe, settings | dict(changes)), tmp_path / name, watcher)
        return state, RunDirectory(tmp_path / name)

    return run


def prompts_of(directory):
    return [int(x["prompt"][:3]) for x in directory.samples.read()[::4]]


@pytest.mark.slow
def test_staleness_0_on_another_mesh_is_the_synchronous_run_and_2_lags_by_just_that(run):
    (expected, plain), (found, apart) = run("plain"), run("apart", {"placement.sampler": 1})
    chex.assert_trees_all_equal(*jax.device_get((found, expected)))
    assert (untimed(apart), apart.samples.read()) == (untimed(plain), plain.samples.read())

    (first, shared), (second, _) = run("shared", {"staleness": 2}), run("own", {"staleness": 2, "placement.sampler": 1})
    chex.assert_trees_all_equal(*jax.device_get((first, second)))
    metrics = shared.metrics.read()
    assert [(x["staleness/mean"], x["staleness/max"]) for x in metrics] == [(n, n) for n in (0, 1, 2, 2, 2)]
    assert [x["logprob_gap/effective_share"] < 0.999 for x in metrics] == [False, True, True, True, True]
    assert metrics[2]["compilations"] == metrics[-1]["compilations"]
    assert prompts_of(shared) == prompts_of(plain) == list(range(100, 110))
    # Steps 1 to 3 were sampled by the first weights, so a run that does not learn writes the same.
    frozen, samples = run("frozen", {"learning_rate": 0, "steps": 4})[1].samples.read(), shared.samples.read()
    assert [samples[n : n + 8] == frozen[n : n + 8] for n in range(0, 32, 8)] == [True, True, True, False]


def test_the_trainer_goes_on_while_rewards_wait_and_the_queue_is_bounded(run):
    together, trained, seen = threading.Barrier(3, timeout=60), [0], []

    class Counter(Watcher):
        def stepped(self, metrics):
            trained[0] = metrics["step"]
            released.set() if metrics["step"] == 2 else None

    def hook(step):
        seen.append(step - trained[0])
        together.wait() if step < 3 else None
        assert step != 2 or released.wait(60)

    calls["hook"], released = hook, threading.Event()
    metrics = run("run", {"staleness": 2}, watcher=Counter())[1].metrics.read()
    assert (len(metrics), max(seen)) == (5, 2)
    assert {"time/trainer_idle_s", "time/sampler_idle_s", "time/transfer_s"} <= metrics[-1].keys()


@pytest.mark.slow
def test_an_exception_on_either_side_ends_both_and_refills_lose_no_prompt(run, tmp_path):
    class Failing(Watcher):
        def stepped(self, metrics):
            raise KeyError("the trainer's")

    def hook(step):
        if step == 3:
            raise KeyError("the grader's")

    changes = {"staleness": 1, "algorithm.refill": "dynamic_sampling(3)", "group_size": 2, "checkpoint_every": 0}
    with pytest.raises(KeyError, match="the trainer's"):
        run("run", changes, watcher=Failing())
    assert (load_run(tmp_path / "run")[2], [x for x in threading.enumerate() if "sampler" in x.name]) == (1, [])
    calls["hook"] = hook
    with pytest.raises(UserError, match="the grader's"):
        run("run", changes)
    assert (load_run(tmp_path / "run")[2], [x for x in threading.enumerate() if "sampler" in x.name]) == (3, [])

    calls["hook"] = None
    state, directory = run("run", changes | {"steps": 8})
    rounds, firsts = [x["refill/rounds"] for x in directory.metrics.read()], directory.samples.read()[::4]
    draws = [(int(x["prompt"][:3]) - 100) // 2 for x in firsts]
    assert max(rounds) > 1
    following = [*draws[2:], *state.memory["lanes"]["draws"].tolist()]
    assert (draws[:2], following) == ([0, 1], [draw + 2 * count for draw, count in zip(draws, rounds, strict=True)])


@pytest.mark.repeated
def test_two_hosts_share_both_meshes_and_lose_no_prompt_to_a_kill_or_a_failure(settings, run, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    changes = {"staleness": 2, "steps": 12, "reward": f"{tmp_path}/reward.py:digits", "reward_timeout": 0}
    config, directory = settings | changes | {"placement.sampler": 1}, RunDirectory(tmp_path / "pair")
    killed = train_pair(config, directory.path, MISBEHAVE="SIGKILL@7")
    assert killed.statuses[1] == -signal.SIGKILL, killed.outputs
    alone = run("alone", changes | {"steps": 4})[1]
    for key in ("loss", "grad_norm", "reward/mean", "staleness/mean", "logprob_gap/mean"):
        np.testing.assert_allclose(
            *([x[key] for x in own.metrics.read()[:4]] for own in (directory, alone)), 1e-3, 1e-5
        )

    failed = train_pair(config, directory.path, MISBEHAVE="raise@5")
    assert failed.statuses == (2, 2), failed.outputs
    assert all("error: Host 1, while scoring" in x and "grader" in x and "Traceback" not in x for x in failed.outputs)
    assert 4 < load_run(directory.path)[2] < 12
    run("pair", changes)
    assert [x["step"] for x in directory.metrics.read()] == list(range(1, 13))
    assert prompts_of(directory) == list(range(100, 124))


@pytest.mark.cases(slow=["own_mesh"])
@pytest.mark.parametrize("place", [{"placement.sampler": 1}, {}], ids=["own_mesh", "shared_mesh"])
def test_two_hosts_keep_one_order_whenever_their_environments_reply(settings, run, tmp_path, place):
    """With refills, so that a batch samples again after it has waited for its reward."""
    (tmp_path / "game.py").write_text(
        "import random, time\nfrom jaxrl_llm.rollout import Environment, Feedback\n"
        "class Game(Environment):\n    stops = tuple('0123456789')\n"
        "    def reset(self, example):\n        return example.prompt\n"
        "    def step(self, message):\n        time.sleep(random.random() / 20)\n        return Feedback('+')\n"
        "game = Game()\n"
    )
    changes = {"staleness": 2, "steps": 4, "reward": "own('tests.tiny:starts_odd')", "max_new_tokens": 12}
    changes |= {"algorithm.environment": f"{tmp_path}/game.py:game", "algorithm.max_observation_tokens": 2}
    changes |= {"algorithm.refill": "dynamic_sampling(2)", "group_size": 2}
    alone, pair = run("alone", changes)[1], RunDirectory(tmp_path / "pair")
    result = train_pair(settings | changes | place, pair.path)
    assert result.statuses == (0, 0), result.outputs
    assert [x["completion"] for x in pair.samples.read()] == [x["completion"] for x in alone.samples.read()]
    assert max(x["refill/rounds"] for x in pair.metrics.read()) == 2
    assert any("+" in x["completion"] for x in pair.samples.read())
    assert tiny.relative_distance(load_run(pair.path)[1], load_run(alone.path)[1]) < 1e-3


@pytest.mark.slow
def test_a_sampler_on_other_hosts_gives_the_run_of_one(settings, run, tmp_path):
    """With episodes, whose tokens the sampler's host must pass on, and with evaluation on the trainer's."""
    changes = {"staleness": 1, "steps": 3, "reward": "tests.tiny:starts_odd", "eval_every": 3, "eval_prompts": 2}
    changes |= {"algorithm.strategy": "independent"}
    alone, pair = run("alone", changes)[1], RunDirectory(tmp_path / "pair")
    result = train_pair(settings | changes | {"placement.sampler": "half"}, pair.path)
    assert result.statuses == (0, 0), result.outputs
    assert tiny.relative_distance(load_run(pair.path)[1], load_run(alone.path)[1]) < 1e-3
    assert (pair.samples.read(), pair.evaluations.read()) == (alone.samples.read(), alone.evaluations.read())
    for key in ("grad_norm", "logprob_gap/mean"):
        np.testing.assert_allclose(*([x[key] for x in own.metrics.read()] for own in (pair, alone)), 1e-3, 1e-5)


@pytest.mark.cases(slow=["changes0-places0"])
@pytest.mark.parametrize(
    ("changes", "places"),
    [
        ({}, {"critic": "host", "reference": "host", "reward_model": 1}),
        ({"lora.rank": 2}, {"critic": 2, "reference": 1, "reward_model": "host"}),
    ],
)
def test_placed_models_give_the_same_run_and_resume_anywhere(run, tmp_path, changes, places):
    changes = changes | {"reward": f"reward_model('{tiny.write_reward_model(tmp_path / 'scorer')}')", "steps": 3}
    changes |= {"algorithm.update_epochs": 1, "eval_every": 3, "eval_prompts": 2, "learning_rate": 1e-3}
    placed = changes | {f"placement.{name}": place for name, place in places.items()}
    expected, plain = run("plain", changes, "ppo_separate")
    rewound(plain, 1, tmp_path / "apart")
    found, apart = run("apart", placed, "ppo_separate")
    for name, place in places.items():
        (where,) = {(x.sharding.memory_kind, frozenset(x.devices())) for x in jax.tree.leaves(found.models[name])}
        assert (where[0] == "pinned_host", jax.devices()[0] in where[1]) == (place == "host",) * 2
    for key in ("loss", "grad_norm", "grad_norm/critic", "value/loss", "kl", "reward/mean"):
        np.testing.assert_allclose(*([x[key] for x in own.metrics.read()] for own in (apart, plain)), 1e-3, 1e-6)
    assert apart.evaluations.read()[-1] == pytest.approx(plain.evaluations.read()[-1], abs=1e-5)
    moments = [x.models["critic"].opt_state[1][0].mu for x in (found, expected)]
    assert tiny.relative_distance(*moments) < 1e-4
    saved = load_run(apart.path, model="critic")
    chex.assert_trees_all_equal(*jax.device_get((saved[0].split(saved[1])[0], found.models["critic"].params)))


@pytest.mark.parametrize("target", [(), ("fsdp",), (None, "fsdp"), ("tensor", "fsdp")])
def test_moving_gives_the_same_values_in_new_buffers(target):
    values = np.arange(32.0).reshape(4, 8)
    first, second = (parallel.make_mesh(devices=own) for own in (jax.devices()[:2], jax.devices()[2:]))
    array = jax.device_put(values, NamedSharding(first, PartitionSpec("fsdp")))
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        found = parallel.moved(array, wanted := NamedSharding(second, PartitionSpec(*target)))
    array.delete()
    assert found.sharding == wanted
    np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("grpo", {"staleness": -1}, "at least 0"),
        ("grpo", {"placement.sampler": 4}, "Leave the trainer"),
        ("grpo", {"placement.sampler": "host"}, "needs devices"),
        ("grpo", {"placement.sampler": "most"}, "must be a number"),
        ("grpo", {"placement.sampler": "half"}, "no halves"),
        ("grpo", {"placement.critic": 1}, "Unknown config key"),
        ("grpo", {"placement.reference": "host", "kl_coef": 0.1, "lora.rank": 2}, "save nothing"),
        ("prorl", {"placement.reference": 1}, "a hook"),
        ("oreal", {"placement.critic": 1, "algorithm.importance_cap": 0}, "one term"),
        ("on_policy_distillation", {"placement.teacher": 1, "algorithm.importance_cap": 0}, "whole vocabulary"),
    ],
)
def test_mistakes(run, recipe, changes, message):
    with pytest.raises(UserError, match=message):
        run("run", changes, recipe)


def test_a_place_that_the_trainers_axes_do_not_divide_is_named(settings, tmp_path):
    with pytest.raises(UserError, match=r"placement\.sampler: The mesh"):
        train(load_config("grpo", settings | {"placement.sampler": 1, "mesh.tensor": 3}), tmp_path)
