"""The laws for branches and roles, on the real sampler and trainer."""

from dataclasses import replace

import chex
import jax
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import strategies
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.extras import ROLES
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.training import train
from jaxrl_llm.parts import Model
from jaxrl_llm.rollout import Role
from jaxrl_llm.strategies.credit import with_edits_rescored
from tests import tiny
from tests.rollout.test_episodes import KEY, ROWS, SAMPLING, Counter

FIRST, SECOND, FROZEN = (
    Role("first"),
    Role("second", Model("second", trained=True)),
    Role("coach", Model("coach"), False),
)
GAME = Counter(["a"])


@strategies.strategy(FIRST, SECOND, FROZEN, memory_bytes=32)
def relay(game):
    """The first role begins, and each goes on from there: the second with what a frozen one has said."""
    game.memory["steps"] = game.memory.get("steps", 0) + 1
    begun = game.play(game.starts, tokens=2 + game.memory["steps"] + game.random.randrange(3))
    hints = game.play([game.start(x, FROZEN, x.text + "?") for x in begun], tokens=4)
    return game.groups(
        [*begun, *(game.advised(replace(x, role=SECOND), y.text) for x, y in zip(game.starts, hints, strict=True))]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


def gathered(model, **settings):
    algorithm = jrl.recipes.grpo(environment=GAME, strategy=relay)
    step = jrl.make_step(model[0], algorithm, tiny.digit_share, optax.sgd(1.0), replace(SAMPLING, **settings))
    state, dataset = step.init(model[1], KEY), jrl.data.Dataset(model[0].tokenizer, GAME.prompted(ROWS))
    other = state.models["second"]._replace(params=jax.tree.map(lambda x: 1.1 * x, model[1]))
    state = replace(state, models=state.models | {"second": other})
    return step, state, tiny.collected(step, state, lambda _: dataset.batch(range(3)), dataset.examples)


@pytest.mark.slow
def test_each_role_is_sampled_and_trained_by_its_own_model_on_any_layout(folder):
    model = tiny.load(folder)
    step, state, pool = gathered(model)
    after, metrics, _ = step.runtime.updater()(state, pool)
    assert metrics["logprob_gap/max"] < 1e-4
    assert (metrics["role/first/count"], metrics["role/second/count"], "role/coach/count" in metrics) == (12, 12, False)
    assert (pool.rollout.tokens[:3, :, :3] == pool.rollout.tokens[:3, :1, :3]).all(), "branches share their start"
    batch = step.prepare(state, step.batch(pool.rollout, pool.values))[1]
    for role, before, now in (("first", state, after), ("second", state.models["second"], after.models["second"])):
        own = replace(batch, advantages=batch.advantages * batch.extras[ROLES][role][..., None])
        _, grads = tiny.dense_gradient(model[0], before.params, own, step.algorithm.loss, SAMPLING.temperature)
        assert tiny.relative_distance(optax.tree.sub(before.params, now.params), grads) < 1e-4
    chex.assert_trees_all_equal(after.models["coach"], state.models["coach"])
    elsewhere = gathered(tiny.load(folder, devices=2, fsdp=2), slots=4)[2]
    np.testing.assert_array_equal(elsewhere.rollout.tokens, pool.rollout.tokens)


@pytest.mark.slow
def test_a_run_with_roles_and_a_memory_resumes_bit_for_bit_and_stops_compiling(folder, tmp_path, monkeypatch):
    tiny.train_on_one_device(monkeypatch)
    settings = {"model.name": folder, "reward": "own('tests.tiny:starts_odd') + length", "learning_rate": 1e-2}
    settings |= {
        "algorithm.strategy": f"{__name__}:relay",
        "prompts_per_step": 2,
        "group_size": 4,
        "max_new_tokens": 12,
    }
    settings |= {"eval_every": 4, "eval_prompts": 2}

    def run(name, steps):
        return jax.device_get(train(load_config("grpo", settings | {"steps": steps}), tmp_path / name))

    whole = run("whole", 4)
    run("broken", 2)
    chex.assert_trees_all_equal(run("broken", 4), whole)
    assert whole.memory["strategy"].tobytes().startswith(b'{"steps": 4}')
    directory = RunDirectory(tmp_path / "whole")
    assert len({record["compilations"] for record in directory.metrics.read()[1:]}) == 1
    assert [x["role"] for x in directory.samples.read() if x["step"] == 1] == ["first"] * 4 + ["second"] * 4


def test_edited_tokens_take_the_trainers_log_probabilities():
    batch = tiny.random_batch()
    edited = np.arange(batch.mask.shape[-1]) < np.full((*batch.length.shape, 1), 3)
    found = with_edits_rescored(replace(batch, extras={"edited": edited * 1.0})).sampler_logprobs
    np.testing.assert_array_equal(found, np.where(edited, batch.old_logprobs, batch.sampler_logprobs))
