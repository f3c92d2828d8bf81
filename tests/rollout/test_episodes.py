"""Episodes of several turns, on the host and in JAX, and the laws for them."""

import asyncio
import random
import threading
import time
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import Stop, UserError
from jaxrl_llm.extras import EVICTIONS, TURN_REWARDS
from jaxrl_llm.rollout import ArrayEnvironment, ArrayFeedback, Environment, Episodes, Feedback, Player
from tests import tiny

KEY, ZERO = jax.random.key(0), tiny.VOCABULARY.index("0")
SAMPLING = jrl.Sampling(group_size=4, max_new_tokens=48, temperature=0.9, narrowings=0)
ROWS = jrl.data.to_examples({"prompt": "1+" * n} for n in (1, 9, 4))


class Counter(Environment):
    """Replies with one digit more each turn, and is done after a turn with a 7."""

    measures = ("steps",)

    def __init__(self, stops=(), delay=lambda: None):
        self.stops, self.delay = stops, delay

    def reset(self, example):
        self.count = len(example.prompt) % 4
        return example.prompt

    def step(self, message):
        self.delay()
        self.count += 1
        return Feedback(str(self.count) * self.count * 3, self.count / 4, "7" in message["content"], {"steps": 1})


class ArrayCounter(ArrayEnvironment):
    def reset(self, prompt):
        return (prompt.length - 1) % 4

    def step(self, count, tokens, turn):
        count += 1
        return count, ArrayFeedback(
            jnp.full(24, ZERO + count), 3 * count, count / 4, jnp.any(turn & (tokens == ZERO + 7))
        )


def play(model, environment, sampling=SAMPLING, rows=ROWS, **limits):
    player, dataset = (
        Player(model[0], sampling, Episodes(environment, **limits)),
        jrl.data.Dataset(model[0].tokenizer, environment.prompted(rows)),
    )
    return player(model[1], dataset.batch(range(len(rows)), len(rows) + 1), dataset.examples, KEY), player


def assert_agrees_with_the_plain_model(model, rollout):
    expected = jax.jit(tiny.dense_logprobs, static_argnums=(0, 3))(*model, rollout, SAMPLING.temperature)
    np.testing.assert_allclose(rollout.logprobs, np.where(rollout.written, expected, 0), atol=1e-4)


@pytest.mark.slow
def test_an_environment_in_jax_gives_the_episodes_of_its_host_twin(model):
    on_host, _ = play(model, Counter(), max_turns=3)
    model, sampling = (replace(model[0], backend=tiny.SMALL_BLOCKS), model[1]), replace(SAMPLING, cache_tokens=120)
    sample = jax.jit(
        lambda: jrl.rollout.sample(*model, on_host.prompts, KEY, sampling, episodes=Episodes(ArrayCounter(), 3))
    )
    in_jax = jax.device_get(sample())
    assert in_jax.extras[EVICTIONS].any()
    assert set(on_host.stop.ravel()) == {Stop.ABSENT, Stop.FINISHED, Stop.TOKEN_LIMIT, Stop.TURN_LIMIT}
    for name in ("tokens", "length", "written", "turn", "stop"):
        np.testing.assert_array_equal(getattr(in_jax, name), getattr(on_host, name), name)
    np.testing.assert_array_equal(in_jax.extras[TURN_REWARDS], on_host.extras[TURN_REWARDS])
    for rollout in (on_host, in_jax):
        assert_agrees_with_the_plain_model(model, rollout)


def test_turns_end_at_stop_texts_and_each_token_is_prefilled_once(model):
    rollout, player = play(
        model, Counter(stops=["a", "h", "i", "+-"]), replace(SAMPLING, max_new_tokens=160), max_turns=8
    )
    assert rollout.turn.max() >= 5
    for at in np.ndindex(3, 4):
        for turn in range(rollout.turn[at].max()):
            said = model[0].tokenizer.decode(rollout.tokens[at][rollout.written[at] & (rollout.turn[at] == turn)])
            assert not any(stop in said[:-1] for stop in ("a", "h", "i", "+-"))
    assert player.prefilled == (rollout.exists & ~rollout.written).sum() + (rollout.prompts.length[:3] - 1).sum()
    assert_agrees_with_the_plain_model(model, rollout)


def test_law_3_the_tools_timing_changes_no_bit(model):
    sampling = replace(SAMPLING, slots=5)
    slow = Counter(["a"], lambda: time.sleep(random.choice([0, 0.03])))
    chex.assert_trees_all_equal(play(model, slow, sampling)[0], play(model, Counter(["a"]), sampling)[0])


@pytest.mark.parametrize("backend", [tiny.SMALL_BLOCKS, tiny.GPU], ids=["cpu", "gpu"])
def test_a_pool_that_runs_out_changes_no_token_and_the_tools_timing_no_bit(model, backend):
    small, sampling = (replace(model[0], backend=backend), model[1]), replace(SAMPLING, cache_tokens=160)
    ample, unhindered = play(model, Counter(["a"]))
    rollout, player = play(small, Counter(["a"]), sampling)
    assert player.prefilled > unhindered.prefilled, "some episodes must be prefilled again"
    np.testing.assert_array_equal(rollout.tokens, ample.tokens)
    assert_agrees_with_the_plain_model(model, rollout)
    slow = Counter(["a"], lambda: time.sleep(random.choice([0, 0.03])))
    chex.assert_trees_all_equal(play(small, slow, sampling)[0], rollout)


@pytest.mark.parametrize("kind", ["mesh", "windows_and_tpu_kernels"])
def test_laws_1_and_2_on_other_layouts(model, model_folder, tmp_path, kind):
    if kind == "mesh":
        other = tiny.load(model_folder, devices=4, fsdp=2, tensor=2)
    else:
        model = tiny.load(tiny.write_model(tmp_path, model_type="mistral", sliding_window=6, num_hidden_layers=1))
        other = replace(model[0], backend=tiny.TPU), model[1]
    rollout, _ = play(other, Counter(["a"]))
    assert rollout.turn.max() >= 2
    assert_agrees_with_the_plain_model(model, rollout)
    if kind == "mesh":
        np.testing.assert_array_equal(rollout.tokens, play(model, Counter(["a"]))[0].tokens)


def test_an_episode_that_waits_does_not_stall_the_others_and_then_runs_out_of_time(model):
    release, steps = threading.Event(), []

    class Stuck(Counter):
        async def step(self, message):
            steps.append(time.monotonic())
            if len(steps) == 1:
                await asyncio.to_thread(release.wait, 60)
            return Feedback("1" * 10_000)

    limits = dict(max_turns=3, max_observation_tokens=5)
    play(model, Counter(list("0123456789ahi")), **limits)  # So that compiling is not counted below.
    rollout, _ = play(model, Stuck(list("0123456789ahi")), timeout_s=3, **limits)
    release.set()
    assert sorted(rollout.stop[:3].ravel()) == [Stop.TURN_LIMIT] * 11 + [Stop.TIME_LIMIT]
    assert len(steps) == 34
    assert steps[-1] - steps[0] < 3, "all the others' turns came while the first was waiting"
    assert (rollout.exists & ~rollout.written).sum() == 11 * 2 * 5


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda: 1 / 0, r"Broken failed on row \d. It raised ZeroDivisionError.*test_episodes.py"),
        (lambda: "text", "must return a Feedback"),
        (lambda: Feedback(""), "observation is empty"),
        (lambda: Feedback("1", measures={"x": 1}), r"List \['x'\]"),
        (lambda: Feedback("1", float("inf")), "infinite"),
    ],
)
def test_a_broken_environment_is_a_clear_error(model, step, message):
    broken = type("Broken", (Environment,), {"step": lambda self, message: step()})
    with pytest.raises(UserError, match=message):
        play(model, broken())


def test_a_step_trains_on_the_policys_tokens_and_adds_the_turns_rewards(model):
    environment, seen = Counter(["a"]), []

    def reward(completions):
        seen.extend(completions)
        return [1.0] * len(completions)

    step = jrl.make_step(
        model[0], jrl.recipes.grpo(environment=environment), jrl.rewards.host(reward), optax.sgd(1.0), SAMPLING
    )
    dataset, state = jrl.data.Dataset(model[0].tokenizer, environment.prompted(ROWS)), step.init(model[1], KEY)
    pool = tiny.collected(step, state, lambda _: dataset.batch(range(3), 4), dataset.examples)
    (after, metrics, _), rollout = step.runtime.updater()(state, pool), pool.rollout
    batch = step.prepare(state, step.batch(rollout, pool.values))[1]
    np.testing.assert_array_equal(batch.mask, rollout.written)
    np.testing.assert_allclose(batch.reward.value[:3], 1 + rollout.extras[TURN_REWARDS][:3].sum(-1))
    assert metrics["logprob_gap/max"] < 1e-3
    assert metrics["episode/turns"] >= metrics["episode/steps"] > 1
    assert not any("333333333" in text for text in seen)
    assert any("333333333" in text for texts in jrl.rollout.completions(model[0].tokenizer, rollout) for text in texts)
    _, grads = tiny.dense_gradient(*model, batch, step.algorithm.loss, SAMPLING.temperature)
    assert tiny.relative_distance(optax.tree.sub(model[1], after.params), grads) < 1e-4
    with pytest.raises(UserError, match="host environment cannot run inside"):
        jax.jit(step)(state, dataset.batch(range(3)))


def test_a_demonstration_is_played_into_the_tokens_that_sampling_would_give(model):
    rows = jrl.data.to_examples(
        [{"prompt": "1+", "actions": ["1a", "2", "7a"]}, {"prompt": "1", "actions": ["7a", "1"]}]
    )
    episodes = Episodes(Counter(["a"]), max_observation_tokens=4)
    stored = jrl.data.encode(
        model[0].tokenizer, jrl.rollout.demonstrated(episodes, model[0].tokenizer, rows[:1]), responses=True
    ).stored
    assert "".join(tiny.VOCABULARY[x] for x in stored.tokens[0, 0, : stored.length[0, 0]]) == "1a33332</s>44447a"
    assert "".join(tiny.VOCABULARY[x] for x in stored.tokens[stored.written]) == "1a2</s>7a"
    with pytest.raises(UserError, match="row 2: the episode ends after action 1 of 2"):
        jrl.rollout.demonstrated(episodes, model[0].tokenizer, rows)


class Oracle(ArrayEnvironment):
    """Each prompt hides one of 8 digits, which a "?" fetches. The next token is the answer."""

    def __init__(self, scrambled):
        self.scrambled = scrambled

    def reset(self, prompt):
        return prompt.ids, jnp.array(False)

    def step(self, state, tokens, turn):
        (row, is_second), said = state, jnp.sum(tokens * turn)
        asks, told = said == tiny.VOCABULARY.index("?"), ZERO + jnp.where(self.scrambled, row // 8, row) % 8
        reward = jnp.where(is_second, said == ZERO + row % 8, 0.1 * asks)
        return (row, jnp.array(True)), ArrayFeedback(
            jnp.where(asks, told, tiny.VOCABULARY.index("."))[None], 1, reward, is_second
        )


@pytest.mark.repeated
def test_a_tiny_model_learns_to_use_a_tool_but_not_one_whose_answers_are_scrambled(tmp_path):
    policy, params = tiny.load(tiny.write_model(tmp_path, num_hidden_layers=1, tie_word_embeddings=True))
    prompts = jrl.data.encode(policy.tokenizer, [{"prompt": "1"}] * 64)
    sampling = jrl.Sampling(8, 3, stop_ids=tuple(range(len(tiny.VOCABULARY))), narrowings=0, slots=512)

    @jax.jit
    def accuracies(scrambled):
        algorithm = jrl.recipes.dr_grpo(
            environment=Oracle(scrambled), max_turns=2, regulariser=jrl.losses.entropy_bonus(0.01)
        )
        solved = 0 * jrl.rewards.jitted(lambda rollout: rollout.extras[TURN_REWARDS][..., 1], "solved")
        step = jrl.make_step(policy, algorithm, solved, optax.adam(5e-3), sampling)
        return jax.lax.scan(lambda state, _: step(state, prompts), step.init(params, KEY), length=45)[1][
            "reward/solved/mean"
        ]

    curve, control = accuracies(False), accuracies(True)
    assert curve[0] < 0.2 < 0.8 < curve[-1]
    assert control[-10:].mean() < 0.2
