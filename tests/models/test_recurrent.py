"""Recurrent layers, whose state must fork from the prompt's in the sampler and in packed rows alike.

The reference takes each sequence alone, a token at a time. tests/parity checks that against transformers.
"""

import functools
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm.extras import EVICTIONS, SAMPLER_PASSES
from jaxrl_llm.kernels import GPU, Signals, TokenIds, causal_recurrence
from jaxrl_llm.kernels.recurrence import packed_recurrence
from jaxrl_llm.plan.memory import cache_bytes
from jaxrl_llm.rollout.cache import last_states
from jaxrl_llm.rollout.episodes import _possible_ends
from jaxrl_llm.rollout.sizes import Sizes, cache_tokens_in
from jaxrl_llm.train import Learner
from tests import tiny
from tests.rollout.test_episodes import ROWS, SAMPLING, Counter, assert_agrees_with_the_plain_model, play

CONFIG = dict(model_type="qwen3_5_text", head_dim=8, full_attention_interval=2, linear_key_head_dim=4)
CONFIG |= dict(linear_value_head_dim=6, linear_num_key_heads=2, linear_num_value_heads=4)
PROMPTS = tiny.prompts([37, 1, 2, 18, 9])


def write(folder, **changes):
    """Its states decay slowly, so that a leak from far back shows."""
    policy, params = tiny.load(tiny.write_family(folder, **CONFIG | changes))
    params = jax.tree.map_with_path(lambda path, x: x - 4 * (path[-1].key == "A_log"), params)
    jrl.models.export(policy, params, folder / "slow")
    return folder / "slow"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("hybrid"))


def test_every_response_in_a_packed_row_is_as_if_alone_after_its_prompt():
    """Prompts and responses that are empty, shorter than the convolution, and longer than a chunk, after padding."""
    rng, length = np.random.default_rng(0), 450
    packed = jax.jit(functools.partial(packed_recurrence, key_width=3))
    plain = jax.jit(lambda signals, filters: causal_recurrence(signals, filters, 3, None)[0])
    for _ in range(12):
        ids, sequences = [], []
        for group in range(int(rng.integers(2)), 9):
            ids += [(-1, -1, 0)] * int(rng.choice([0, 0, 5]))
            prompt = list(range(len(ids), len(ids) + int(rng.choice([0, 1, 2, 30, 64, 70]))))
            ids += [(group, -1, n) for n in range(len(prompt))]
            for size in rng.choice([1, 2, 17, 64, 80], 3):
                sequences.append([*prompt, *range(len(ids), len(ids) + size)])
                ids += [(group, len(sequences), len(prompt) + n) for n in range(size)]
        ids = TokenIds(*np.array([*ids, *[(-1, -1, 0)] * length][:length]).T[:, None])
        gates = rng.random((2, 1, length, 2, 2))
        signals = Signals(rng.normal(size=(1, length, 2, 14)), -0.05 * gates[0], gates[1])
        filters = rng.normal(size=(4, 2, 14))
        found = np.asarray(packed(signals, filters, ids))
        for places in (x for x in sequences if x[-1] < length):
            padded = np.pad(places, (0, 150 - len(places)))
            expected = np.asarray(plain(Signals(*(x[:, padded] for x in signals)), filters))
            np.testing.assert_allclose(found[0, places], expected[0, : len(places)], atol=1e-4)


@pytest.mark.cases(slow=["xla"])
@pytest.mark.parametrize(
    ("backend", "mesh"), [(tiny.SMALL_BLOCKS, dict(devices=4, fsdp=2, tensor=2)), (tiny.GPU, {})], ids=["xla", "gpu"]
)
def test_law_1_holds_when_responses_are_turned_out_and_no_token_is_guessed(folder, backend, mesh):
    policy, params = tiny.load(folder, **mesh)
    sampling = jrl.Sampling(3, 40, slots=8, narrowings=1, cache_tokens=160, draft_tokens=2)
    rollout = tiny.sample(replace(policy, backend=backend), params, PROMPTS, jax.random.key(0), sampling)
    rollout = jax.device_get(rollout)
    assert rollout.extras[EVICTIONS].sum() > 0
    assert SAMPLER_PASSES not in rollout.extras
    dense = jax.jit(tiny.dense_logprobs, static_argnums=0)(*tiny.load(folder), replace(rollout, extras={}))
    np.testing.assert_allclose(rollout.logprobs, np.where(rollout.exists, dense, 0), atol=1e-4)


@pytest.mark.slow
def test_law_2_holds_in_scanned_layers_on_a_mesh(tmp_path):
    folder, batch, loss = write(tmp_path, num_hidden_layers=4), tiny.random_batch(), jrl.recipes.grpo().loss
    policy, params = tiny.load(folder, devices=4, fsdp=2, tensor=2)
    policy = replace(policy, backend=replace(tiny.SMALL_BLOCKS, scan_layers=True))
    learner = Learner(policy, microbatching=jrl.Microbatching(160, "keep_products"))
    found = jax.jit(functools.partial(learner.gradient, loss=loss))(params, batch)
    assert tiny.relative_distance(found.grads, tiny.dense_gradient(*tiny.load(folder), batch, loss)[1]) < 1e-4


@pytest.mark.slow
def test_a_judge_reads_each_prompt_from_a_state_of_its_own(folder):
    policy, params = tiny.load(folder)
    policy = replace(policy, backend=tiny.SMALL_BLOCKS)
    last = jax.jit(last_states, static_argnums=0)(policy, params, PROMPTS)
    expected = jax.jit(policy)(params, PROMPTS.tokens)[jnp.arange(5), PROMPTS.length - 1]
    np.testing.assert_allclose(policy.logits(policy.head(params), last[:, None])[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("group_size", [1, 8])
def test_states_and_pages_together_keep_within_the_memory(tmp_path, group_size):
    wide = CONFIG | dict(linear_key_head_dim=256, linear_value_head_dim=256)
    policy = jrl.models.load_policy(
        tiny.write_model(tmp_path, **wide), mesh=jrl.parallel.make_mesh(devices=jax.devices()[:1])
    )
    policy, free = replace(policy, backend=GPU).for_sampling, 10**8
    sizes = Sizes.of(policy, jrl.Sampling(group_size, 32768, cache_tokens=cache_tokens_in(policy, free)), 512, 512)
    assert 0.8 * free < cache_bytes(policy, sizes) < free


@pytest.mark.slow
def test_episodes_on_the_host_go_on_after_stop_texts_and_after_losing_their_pages(folder):
    """Two shards with one slot each hold fewer states than there are prompts."""
    policy, params = tiny.load(folder, devices=2)
    model, rows = (replace(policy, backend=tiny.SMALL_BLOCKS), params), ROWS + ROWS[:2]
    for slots in (2, 8):
        sampling = replace(SAMPLING, slots=slots, cache_tokens=240)
        rollout, player = play(model, Counter(["a", "h", "+-"]), sampling, rows, max_turns=8)
        assert rollout.turn.max() >= 3
        assert_agrees_with_the_plain_model(tiny.load(folder), jax.device_get(rollout))
    assert player.prefilled > (rollout.exists & ~rollout.written).sum() + rollout.prompts.length.sum()


@pytest.mark.slow
def test_branches_go_on_from_the_state_at_their_fork(folder):
    @jrl.strategies.strategy()
    def forks(game):
        begun = game.play(game.starts, tokens=5)
        return game.groups(begun)

    (policy, params), counter = tiny.load(folder), Counter(["a"])
    algorithm = jrl.recipes.grpo(environment=counter, strategy=forks)
    step = jrl.make_step(policy, algorithm, tiny.digit_share, optax.sgd(1.0), SAMPLING)
    state, dataset = step.init(params, jax.random.key(0)), jrl.data.Dataset(policy.tokenizer, counter.prompted(ROWS))
    rollout = tiny.collected(step, state, lambda _: dataset.batch(range(3)), dataset.examples).rollout
    assert (rollout.tokens[:, :, :5] == rollout.tokens[:, :1, :5]).all()
    assert (rollout.tokens != rollout.tokens[:, :1]).any()
    assert_agrees_with_the_plain_model((policy, params), replace(rollout, extras={}))


def test_a_slot_pauses_at_every_token_that_can_end_a_stop_text():
    tokenizer = SimpleNamespace(token_bytes=[b"</", b"a>", b">\n", b"x</a>y", b"b>", b"a", b""])
    assert _possible_ends(tokenizer, [b"</a>"]) == (1, 2, 3)
