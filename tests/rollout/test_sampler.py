from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxrl_llm import Sampling, Stop, UserError
from jaxrl_llm.rollout.cache import last_states
from jaxrl_llm.rollout.sampling import choose
from tests import tiny

KEY = jax.random.key(0)
SAMPLING = Sampling(group_size=6, max_new_tokens=40, temperature=0.8)
# Longer than a prefill chunk, a lone token, and a row that only pads the batch.
PROMPTS = tiny.prompts([5, 70, 1, 0, 33, 12, 64, 65, 2, 9, 20])


@pytest.fixture(scope="module")
def rollout(model):
    return tiny.sample(*model, PROMPTS, KEY, replace(SAMPLING, slots=66, narrowings=0))


def test_logprobs_are_those_of_plain_causal_attention(model, rollout):
    dense = jax.jit(tiny.dense_logprobs, static_argnums=(0, 3))(*model, rollout, SAMPLING.temperature)
    assert rollout.length.max() > 32, "the test must cross a block of the cache"
    np.testing.assert_allclose(rollout.logprobs, jnp.where(rollout.exists, dense, 0), atol=1e-4)


def test_a_response_ends_at_its_first_stop_token_from_either_file(rollout):
    last_tokens = set()
    for b, g in np.argwhere(rollout.valid):
        *body, last = rollout.tokens[b, g, : rollout.length[b, g]].tolist()
        assert not {tiny.EOS, tiny.END} & set(body)
        if last in (tiny.EOS, tiny.END):
            assert rollout.stop[b, g] == Stop.FINISHED
        else:
            assert (rollout.stop[b, g], len(body) + 1) == (Stop.TOKEN_LIMIT, 40)
        last_tokens.add(last)
    assert {tiny.EOS, tiny.END} < last_tokens
    np.testing.assert_array_equal(rollout.written, rollout.exists)


def test_a_padding_prompt_gets_no_responses(rollout):
    np.testing.assert_array_equal(rollout.valid.all(axis=1), PROMPTS.length > 0)
    assert not rollout.length[3].any()


def test_ids_that_the_tokenizer_lacks_are_never_sampled(rollout):
    assert set(np.unique(rollout.tokens)) == set(range(len(tiny.VOCABULARY)))


@pytest.mark.parametrize(("slots", "narrowings"), [(1, 0), (7, 0), (64, 2)])
def test_refilling_and_narrowing_give_each_row_the_same_tokens(model, rollout, slots, narrowings):
    refilled = tiny.sample(*model, PROMPTS, KEY, replace(SAMPLING, slots=slots, narrowings=narrowings))
    np.testing.assert_array_equal(refilled.tokens, rollout.tokens)
    np.testing.assert_array_equal(refilled.stop, rollout.stop)
    np.testing.assert_allclose(refilled.logprobs, rollout.logprobs, atol=1e-4)


@pytest.mark.parametrize("slots", [16, 64], ids=["refilling", "narrowing"])
def test_a_mesh_gives_each_row_the_same_tokens(model_folder, rollout, slots):
    policy, params = tiny.load(model_folder, devices=4, fsdp=2, tensor=2)
    sharded = tiny.sample(policy, params, PROMPTS, KEY, replace(SAMPLING, slots=slots))
    np.testing.assert_array_equal(sharded.tokens, rollout.tokens)


def test_budgets_cut_responses_while_stragglers_pin_every_page(model, rollout):
    budget = np.ones((11, 6), int)
    budget[np.arange(11), rollout.length.argmax(axis=1)] = 40
    budget[0, 0] = 0
    exact = np.argwhere(rollout.finished & (budget == 1))[3]
    budget[*exact] = rollout.length[*exact]
    cut = tiny.sample(*model, PROMPTS, KEY, replace(SAMPLING, slots=6), budget)
    np.testing.assert_array_equal(cut.length, np.minimum(rollout.length, budget))
    np.testing.assert_array_equal(cut.tokens, np.where(cut.exists, rollout.tokens, 0))
    assert cut.stop[0, 0] == Stop.ABSENT
    assert cut.stop[*exact] == Stop.FINISHED, "a stop token in the last place still finishes the response"


def test_equal_prompts_get_different_samples_and_the_seed_decides_them(model):
    same = jax.tree.map(lambda x: x[np.zeros(11, int)], PROMPTS)
    first, again, other = (
        tiny.sample(*model, same, jax.random.key(seed), replace(SAMPLING, slots=66, narrowings=0)) for seed in (1, 1, 2)
    )
    long = np.concatenate([first.tokens[first.length > 6], other.tokens[other.length > 6]])
    assert len(np.unique(long, axis=0)) == len(long) > 40
    np.testing.assert_array_equal(first.tokens, again.tokens)


@pytest.mark.slow
def test_frequencies_of_two_token_responses_match_the_model(model):
    policy, params = model
    prompt, size, count = tiny.prompts([6]), len(tiny.VOCABULARY), 30_000
    many = jax.tree.map(lambda x: jnp.repeat(x, 30, axis=0), prompt)
    sampled = tiny.sample(
        policy, params, many, KEY, Sampling(count // 30, 2, temperature=0.7, slots=1000, narrowings=0)
    )
    continued = jnp.concatenate([jnp.tile(prompt.tokens, (size, 1)), jnp.arange(size)[:, None]], axis=1)
    probabilities = np.asarray(jax.nn.softmax(jax.jit(policy)(params, continued)[:, -2:, :size] / 0.7), float)
    probabilities[[tiny.EOS, tiny.END], 1] = np.eye(size)[0]  # After a stop token the record holds 0.
    expected = (probabilities[0, 0][:, None] * probabilities[:, 1]).ravel() * count
    observed = np.bincount((sampled.tokens[..., 0] * size + sampled.tokens[..., 1]).ravel(), minlength=size**2)
    rare = expected < 5
    observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    assert len(expected) > 100
    assert scipy.stats.chisquare(observed, expected * count / expected.sum()).pvalue > 0.01


def test_greedy_takes_the_likeliest_token_and_extra_stop_ids_end_it(model):
    prompts = tiny.prompts([4, 9])
    greedy = tiny.sample(*model, prompts, KEY, Sampling(1, 6, temperature=0))
    chunk = tiny.dense_chunk(*model, greedy)
    np.testing.assert_array_equal(greedy.tokens[:, 0], np.where(greedy.exists[:, 0], chunk.logits.argmax(axis=-1), 0))
    assert np.isfinite(greedy.logprobs).all()
    assert greedy.length[0, 0] > 1
    stopped = tiny.sample(*model, prompts, KEY, Sampling(1, 6, temperature=0, stop_ids=(int(greedy.tokens[0, 0, 0]),)))
    assert (stopped.length[0, 0], stopped.stop[0, 0]) == (1, Stop.FINISHED)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [(dict(), 4), (dict(top_k=2), 2), (dict(top_p=0.7), 2), (dict(top_p=0.8), 3), (dict(top_k=2, top_p=0.6), 1)],
)
def test_truncation_limits_the_draw_but_not_the_recorded_probability(settings, kept):
    probabilities = np.array([0.5, 0.25, 0.15, 0.1])
    draw = jax.jit(jax.vmap(lambda key: choose(key, jnp.log(probabilities), Sampling(**settings))))
    tokens, logprobs, _ = draw(jax.random.split(KEY, 4000))
    np.testing.assert_allclose(
        np.bincount(tokens) / 4000, probabilities[:kept] / probabilities[:kept].sum(), atol=0.025
    )
    np.testing.assert_allclose(logprobs, np.log(probabilities[np.asarray(tokens)]), atol=1e-6)


def test_prefill_by_pages_gives_the_state_after_each_prompt(model):
    policy, params = model
    prompts = tiny.prompts([150, 9, 64, 65, 1])
    hidden = jax.jit(last_states, static_argnums=0)(policy, params, prompts)
    expected = jax.jit(policy)(params, prompts.tokens)[np.arange(5), prompts.length - 1]
    np.testing.assert_allclose(policy.logits(policy.head(params), hidden[:, None])[:, 0], expected, atol=1e-4)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_prompts(model):
    def temporary_bytes(count):
        lowered = tiny.sample.lower(*model, tiny.prompts([64] * count), KEY, Sampling(4, 32, slots=16))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    records = 144 * 4 * 32 * 8  # The tokens and log-probabilities themselves.
    assert temporary_bytes(160) - temporary_bytes(16) < 2 * records


@pytest.mark.parametrize("settings", [dict(temperature=-1), dict(top_p=0), dict(max_new_tokens=0), dict(top_k=-1)])
def test_impossible_settings_are_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Sampling(**settings)
