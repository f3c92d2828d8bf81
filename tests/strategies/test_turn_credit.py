"""The methods that learn or measure a turn's worth, against their formulas written out in loops."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import log_sigmoid

import jaxrl_llm as jrl
from jaxrl_llm import Batch, Score
from jaxrl_llm.core import prepare
from jaxrl_llm.extras import ROLES, TURN_MEASURES
from jaxrl_llm.recipes import turn_credit
from jaxrl_llm.types import turns_of
from tests import tiny
from tests.scripted import of, play, says

MASK = np.array([[list(map(int, x)) for x in ("11101100", "11001011", "11110000", "10111000")]] * 2, bool)
TURN = turns_of(MASK)
TURNS = {at: [np.flatnonzero(MASK[at] & (TURN[at] == n)) for n in range(TURN[at].max() + 1)] for at in np.ndindex(2, 4)}
RNG = np.random.default_rng(0)
REWARD = RNG.normal(size=(2, 4)).astype("f4")


def noise():
    return RNG.normal(size=MASK.shape).astype("f4")


def prepared(algorithm, step=100, **fields):
    """The batch after the transforms, and the made-up readouts before the update and in it."""
    declared = algorithm.declared
    old = {name: noise() for name in (*declared.reads, "logprobs", "ref_logprobs")}
    batch = Batch(None, TURN, np.full((2, 4), 8), MASK, Score.of(REWARD), token_rewards=0 * noise(), segments=TURN)
    batch = replace(jax.tree.map(jnp.asarray, replace(batch, **fields)), step=jnp.int32(step), key=jax.random.key(0))
    probe = type("Probe", (), {"read": lambda self, batch, wanted: {name: old[name] for name in wanted}})()
    batch = jax.jit(lambda batch: prepare.run_pipeline(algorithm, batch, {}, probe)[0])(batch)
    outputs = {name: noise() for name in ("logprobs", *declared.readouts)}
    return replace(batch, old_logprobs=old["logprobs"]), old, outputs


def test_archer():
    rewards = np.zeros(MASK.shape, "f4")
    rewards[:, 0, 2] = 0.3
    batch, old, new = prepared(algorithm := turn_credit.archer(gamma=0.9), token_rewards=rewards)
    terms = []
    for at, turns in TURNS.items():
        lowest = np.minimum(old["value/critic_1"][at], old["value/critic_2"][at])
        for turn, following in zip(turns, [*turns[1:], None], strict=True):
            r = rewards[at][turn].sum() + (REWARD[at] - rewards[at].sum() if following is None else 0)
            found = -(lowest[turn[-1]] - lowest[turn[0]]) * new["logprobs"][at][turn].sum()
            for own, slow in ((new[f"value/critic_{n}"][at], old[f"value/target_{n}"][at]) for n in (1, 2)):
                found += (own[turn[-1]] - r - (0 if following is None else 0.9 * slow[following[0]])) ** 2
                found += (own[turn[0]] - slow[turn[-1]]) ** 2
            terms.append(found)
    assert jax.jit(algorithm.objective)(new, batch)[0] == pytest.approx(np.mean(terms), rel=1e-5)
    assert not prepared(algorithm, step=19)[0].advantages.any()


def test_archers_targets_follow_their_critics(model):
    step = jrl.make_step(model[0], turn_credit.archer(polyak=0.25), tiny.digit_share, optax.sgd(1.0))
    state = step.init(model[1], jax.random.key(0))
    moved = state.models["critic_2"]._replace(params=jax.tree.map(lambda x: x + 4, state.models["critic_2"].params))
    after = replace(state, models=state.models | {"critic_2": moved})
    for hook in step.algorithm.hooks:
        after = hook(after, step)
    biases = {name: float(x.params["value_head"]["bias"][0]) for name, x in after.models.items()}
    assert biases == {"critic_1": 0, "critic_2": 4, "target_1": 0, "target_2": 1}


def test_spa_rl():
    malformed = np.zeros((2, 4, 3), "f4")
    malformed[:, 1, 1] = 1
    algorithm = turn_credit.spa_rl(kl_coef=0.0)
    batch, old, new = prepared(algorithm, extras={TURN_MEASURES: {"malformed": malformed}})
    expected, errors = np.zeros(MASK.shape), []
    for at, turns in TURNS.items():
        for n, turn in enumerate(turns):
            expected[at][turn[-1]] = old["value/progress"][at][turn[-1]] + 0.5 * (1 - malformed[at][n])
        errors.append((sum(new["value/progress"][at][turn[-1]] for turn in turns) - REWARD[at]) ** 2)
    np.testing.assert_allclose(jrl.advantages.token_rewards(batch), expected, atol=1e-5)
    assert jax.jit(algorithm.objective)(new, batch)[1]["progress/loss"] == pytest.approx(np.mean(errors), rel=1e-5)


def test_sweet_rl():
    is_candidate = np.array([[False] * 4, [True] * 4])
    extras = {ROLES: {"agent": ~is_candidate, "candidate": is_candidate}, "given": 0 * noise()}
    algorithm = turn_credit.sweet_rl()
    batch, old, new = prepared(algorithm, extras=extras, reward=Score.of(REWARD * ~is_candidate))

    def worth(logprobs, at):
        return sum((logprobs - old["logprobs/judge_base"])[at][turn].mean() for turn in TURNS[at])

    ranked = np.argsort(
        [(old["logprobs/judge"] - old["logprobs/judge_base"])[1, g][MASK[1, g]].mean() for g in range(4)]
    )
    low, high = sorted(np.flatnonzero(batch.mask[1].any(axis=-1)), key=list(ranked).index)
    assert (low in ranked[:2], high in ranked[2:]) == (True, True)
    moved = ((new["logprobs"] - old["ref_logprobs"]) * MASK).sum(axis=-1)[1]
    policy = -log_sigmoid(0.1 * (moved[high] - moved[low])) - 0.01 * new["logprobs"][1, high][MASK[1, high]].mean()
    sums = [worth(new["logprobs/judge"], (0, g)) for g in range(4)]
    judge = np.mean(
        [-log_sigmoid(0.1 * (sums[i] - sums[j])) for i, j in np.ndindex(4, 4) if REWARD[0, i] > REWARD[0, j]]
    )
    assert jax.jit(algorithm.objective)(new, batch)[0] == pytest.approx(float(policy + judge), rel=1e-5)


def test_sweet_rls_candidates_are_never_played_and_only_the_judge_sees_the_solution():
    rows = [{"prompt": "Go.", "grid": "P_G", "answer": "right right"}]
    script = lambda context, number: f"<answer>{'left' if number == 1 else 'right'}</answer>"  # noqa: E731
    played, _, listed = play(turn_credit.sweet_rl(candidates=3), script, rows, 0 * says("right"))
    assert of(listed, "agent", "reward") == [1, 0]
    moves = [f"<answer>{x}</answer>" for x in ("right", "left", "right")]
    assert of(listed, "candidate", "text") == [*moves, *(f"{moves[0]}\n_PG\n{x}" for x in moves)]
    prompts = played.rollout.prompts
    assert (prompts.contexts["judge"].length > prompts.length + len("right right"))[prompts.length > 0].all()
    assert {x["prompt"] for x in listed} == {"Go."}


def test_step_search():
    row = {"prompt": "Q", "answer": "7", "documents": ["red is 7", "blue was 2"]}
    row |= {"gold_passages": ["red is 7", "green"], "sub_queries": ["red door"]}

    def script(context, number):
        turn = context.count("</information>")
        return [
            "<search>blue</search>",
            "<search>red</search>",
            "<search>red</search>",
            "hm" if number else "<answer>7</answer>",
        ][min(turn, 3)]

    algorithm = turn_credit.step_search(kl_coef=0.0, max_turns=4)
    batch = play(algorithm, script, [row], jrl.rewards.qa())[1]
    np.testing.assert_allclose(batch.extras["turn_rewards"][0, 0], [0, 0.6 * 0.5, -0.6, 0], atol=1e-6)
    shaped = algorithm.transforms[0](batch)
    np.testing.assert_allclose(shaped.reward.value[0], [1 + 0.618 * 2 / 3 - 0.3, -1], atol=1e-6)
    assert not shaped.token_rewards[0, 1].any()
