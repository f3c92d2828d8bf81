"""What recipes need of a step beyond GRPO: other models, other sources of responses, refilling, memory and hooks."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import Origin, hooks, losses, recipes
from jaxrl_llm.core import prepare
from jaxrl_llm.core.state import ModelState
from jaxrl_llm.parts import adaptive_kl
from tests import arrays, tiny

KEY = jax.random.key(0)
SAMPLING = jrl.Sampling(group_size=4, max_new_tokens=5, temperature=0.9, narrowings=0)
EXAMPLES = jrl.envs.arithmetic(4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def model(folder):
    return tiny.load(folder)


def start(model, algorithm, reward=tiny.starts_odd, optimizer=None, others=None, examples=EXAMPLES, **options):
    others, optimizer = others or {}, optimizer or optax.sgd(1.0)
    policies, weights = ({name: pair[side] for name, pair in others.items()} for side in (0, 1))
    step = jrl.make_step(model[0], algorithm, reward, optimizer, SAMPLING, models=policies, **options)
    prompts = jrl.data.encode(model[0].tokenizer, examples, responses=algorithm.reads_stored)
    return step, step.init(model[1], KEY, prompts, weights), prompts


def moved(params, seed=1):
    return optax.tree.add_scale(params, 0.1, optax.tree.random_like(jax.random.key(seed), params))


@pytest.mark.cases(slow=["separate_critic"])
@pytest.mark.parametrize("name", ["separate_critic", "contrastive"])
def test_laws_1_and_2_hold_with_a_critic(folder, name):
    """One device with whole groups, against four with small microbatches."""
    algorithm = recipes.ppo(separate_critic=True, critic_rate=3.0) if name == "separate_critic" else recipes.carft(1.0)
    changes = []
    for devices, tokens in ((1, None), (4, 48)):
        mesh = jrl.parallel.make_mesh(devices=jax.devices()[:devices])
        model = jrl.models.load(folder, mesh=mesh, value_head=algorithm.needs_value_head)
        step, before, prompts = start(
            model, algorithm, optimizer=optax.sgd(0.1), microbatching=jrl.Microbatching(tokens)
        )
        after, metrics = jax.jit(step)(before, prompts)
        assert metrics["logprob_gap/max"] < 1e-3
        changes.append(optax.tree.sub((after.params, after.models), (before.params, before.models)))
    policy, others = changes[0]
    assert optax.tree.norm(others["reference"]) == 0
    assert optax.tree.norm((others["critic"].params if "critic" in others else policy)["value_head"]) > 0
    assert tiny.relative_distance(changes[1], changes[0]) < 1e-4


@pytest.mark.slow
def test_a_teacher_of_another_size_sees_its_own_prompt_and_gives_the_dense_gradient(model, tmp_path):
    teacher = tiny.load(tiny.write_model(tmp_path, hidden_size=16, vocab_size=40))
    examples = [replace(x, contexts={"teacher": "1" * 9 * index + x.prompt}) for index, x in enumerate(EXAMPLES)]
    step, state, prompts = start(model, recipes.distillation(2.0), others={"teacher": teacher}, examples=examples)
    after, metrics = jax.jit(step)(state, prompts)
    batch, known = step.batch(*step.collect(state, prompts)), len(tiny.VOCABULARY)

    def dense(params):
        sides = (*teacher, replace(batch, prompts=prompts.shown_to("teacher"))), (model[0], params, batch)
        log_p, log_q = (jax.nn.log_softmax(tiny.dense_chunk(*side).logits[..., :known] / 2) for side in sides)
        return 4 * jnp.mean((jnp.exp(log_p) * (log_p - log_q)).sum(-1).reshape(batch.mask.shape), where=batch.mask)

    value, grads = jax.jit(jax.value_and_grad(dense))(model[1])
    np.testing.assert_allclose(metrics["loss"], value, rtol=1e-4)
    assert tiny.relative_distance(optax.tree.sub(model[1], after.params), grads) < 1e-4


def test_salsa_blends_its_reference(model):
    policy, other = model[0].with_value_head, moved(model[1])
    params = optax.tree.zeros_like(policy.abstract_params) | model[1]
    _, state, _ = start((policy, params), recipes.salsa(0.25), others={"reference": (model[0], other)})
    expected = jax.tree.map(lambda own, given: 0.75 * own + 0.25 * given, model[1], other)
    chex.assert_trees_all_close(state.models["reference"].params, expected, atol=1e-6)


@pytest.mark.slow
def test_remax_scores_a_greedy_response_and_does_not_train_on_it(model):
    step, state, prompts = start(model, recipes.remax(), tiny.digit_share)
    rollout, values = jax.jit(step.collect)(state, prompts)
    batch, greedy = step.prepare(state, step.batch(rollout, values))[1], rollout.origin == Origin.GREEDY.value
    likeliest = tiny.dense_chunk(*model, rollout).logits.argmax(-1).reshape(rollout.tokens.shape)
    is_likeliest = ((rollout.tokens == likeliest) | ~rollout.exists).all(-1)
    assert greedy.sum(1).tolist() == [1] * 4
    assert is_likeliest[greedy].all()
    assert not is_likeliest[~greedy].all()
    assert not batch.mask[greedy].any()
    reward = values["digit_share"]
    np.testing.assert_allclose(batch.advantages[..., 0], (reward - reward[greedy][:, None]) * ~greedy, atol=1e-6)


def test_dynamic_sampling_fills_the_batch_with_mixed_groups_inside_and_outside_jit(model):
    def reward(rollout):
        """Only every third prompt gives a mixed group. Shaping makes all differ, which must not count."""
        return (rollout.prompts.ids % 3 == 0)[:, None] & (jnp.arange(4) == 0)

    step, state, prompts = start(
        model, recipes.dapo(rounds=4, update_epochs=1), reward, examples=jrl.envs.arithmetic(12)
    )
    (inside, metrics), (outside, _) = jax.jit(step)(state, prompts), step(state, prompts)
    assert [float(metrics[f"refill/{name}"]) for name in ("rounds", "filled")] == [3, 1]
    assert (inside.step, inside.draws, outside.draws) == (1, 3, 3)
    np.testing.assert_allclose(metrics["reward/mean"], 1 / 12, err_msg="of the first round, before the filter")
    assert metrics["tokens/prompt"] == prompts.length[:9].sum()
    assert tiny.relative_distance(outside.params, inside.params) < 1e-6

    def batches(round):
        return jax.tree.map(lambda x: x[3 * round : 3 * round + 3], replace(prompts, ids=jnp.minimum(prompts.ids, 4)))

    pool = tiny.collected(step, state, batches)
    assert (pool.rollout.prompts.ids[pool.filled].tolist(), pool.rounds) == ([0, 3], 4), "it trains on what it has"


@pytest.mark.slow
def test_rlpr_reads_the_golds_probability_after_each_reasoning_from_the_model(model):
    algorithm = recipes.rlpr(marker="i", format_weight=0.0)
    step, state, prompts = start(model, algorithm, jrl.rewards.zero(), examples=algorithm.examples(EXAMPLES, [])[0])
    batch = jax.device_get(jax.jit(lambda: step.prepare(state, step.batch(*step.collect(state, prompts)))[1])())
    marker, logits = tiny.VOCABULARY.index("i"), jax.jit(model[0].__call__)

    def chance(b, reasoning):
        before = [*prompts.tokens[b, : prompts.length[b]].tolist(), *reasoning]
        gold = [tiny.VOCABULARY.index(x) for x in f" {EXAMPLES[b].answer}"]
        found = jax.nn.softmax(logits(model[1], np.array([(before + gold + [0] * 40)[:40]]))[0] / SAMPLING.temperature)
        return np.asarray(found)[len(before) - 1 + np.arange(len(gold)), gold].mean()

    for b, g in np.ndindex(4, 4):
        said = batch.tokens[b, g, : batch.length[b, g] - batch.finished[b, g]].tolist()
        gain = chance(b, said[: said.index(marker) + 1] if marker in said else said) - chance(b, [])
        np.testing.assert_allclose(batch.reward.value[b, g], max(gain, 0), atol=1e-5)
    assert (batch.reward.value > 0).any()
    assert (batch.tokens == marker)[batch.mask].any()


@pytest.mark.slow
def test_relift_stores_failures_and_releases_the_newest():
    (buffer,), x = recipes.relift(buffer=3).transforms, arrays.inputs_for(recipes.relift())
    batch = arrays.batch_of(jax.tree.map(jnp.asarray, x | {"outcome": np.repeat([[0.0], [1], [0], [1]], arrays.G, 1)}))
    first, memory = buffer(batch, buffer.init(batch.prompts))
    second, memory = buffer(replace(batch, prompts=replace(batch.prompts, ids=batch.prompts.ids + 10)), memory)
    assert (first.scalars["buffer/size"], first.mask[4:].sum(), first.mask[:, -1].sum()) == (2, 0, 0)
    assert second.prompts.ids[4:].tolist() == [2, 10, 12]
    assert second.mask[4:].sum(axis=(1, 2)).tolist() == [3, 3, 3]
    assert (memory[1], memory[0].ids[0]) == (1, 0)


@pytest.mark.parametrize(
    ("algorithm", "metrics", "name", "expected"),
    [
        (recipes.grpo(kl_coef=adaptive_kl(0.5, 6.0, 0.1)), {"kl/response": 6.6}, "kl/coefficient", 0.5 * 1.01**2),
        (recipes.grpo(kl_coef=adaptive_kl(0.5, 6.0, 0.1)), {"kl/response": 0.0}, "kl/coefficient", 0.5 * 0.98**2),
        (recipes.grpo(kl_coef=adaptive_kl(0.5)), {"kl/response": np.nan}, "kl/coefficient", 0.5),
        (recipes.amft(entropy_rate=0.1), {"entropy": [2.0, 3.0]}, "imitation_weight", 0.7),
        (recipes.epo(), {"entropy/turn_0": [0.2, 0.4]}, "entropy/history_0", 0.3),
    ],
)
def test_a_part_remembers_two_steps(algorithm, metrics, name, expected):
    x, memory = arrays.inputs_for(algorithm), {part.name: part.init(None) for part in algorithm.pipeline if part.init}
    for index in range(2):
        seen = {key: jnp.broadcast_to(jnp.asarray(value), 2)[index] for key, value in metrics.items()}
        memory = prepare.observe(algorithm, seen, memory)
    batch, _ = prepare.run_pipeline(
        algorithm, arrays.batch_of(jax.tree.map(jnp.asarray, x)), memory, arrays.Probe(x["old"])
    )
    np.testing.assert_allclose(batch.scalars[name], expected, rtol=1e-6)
    if name == "entropy/history_0":
        outside, bonus = (x["outputs"]["entropy"] > 0.6)[x["mask"]].mean(), x["outputs"]["entropy"][x["mask"]].mean()
        found = algorithm.objective(x["outputs"], batch)[0] - losses.policy_gradient()(x["outputs"], batch)[0]
        np.testing.assert_allclose(found, -1e-3 * (bonus - 0.1 * outside), rtol=1e-3)


def test_prorl_resets_reference_and_momentum_but_not_the_schedule(model):
    step, state, _ = start(model, recipes.prorl(reset_every=2), optimizer=optax.adam(optax.linear_schedule(0, 1, 9)))
    state = replace(state, params=moved(model[1]), opt_state=step.optimizer.update(model[1], state.opt_state)[1])
    (hook,) = step.algorithm.hooks
    early, due = (hook(replace(state, step=jnp.int32(number)), step) for number in (3, 4))
    chex.assert_trees_all_equal((early.models, early.opt_state), (state.models, state.opt_state))
    chex.assert_trees_all_equal(due.models, {"reference": ModelState(state.params)})
    assert (optax.tree.norm(due.opt_state[0]), due.opt_state[1].count) == (0, 1)


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ([], "bfloat16"),
        ([hooks.every(2, hooks.reset_optimizer())], "bfloat16"),
        ([hooks.every(2, hooks.refresh(share=0.01))], "float32"),
        ([lambda state, step: state], "float32"),
        ([hooks.every(2, hooks.reset_optimizer(), lambda state, step: state)], "float32"),
    ],
)
def test_a_model_is_held_in_the_compute_type_unless_it_may_change(folder, changes, dtype):
    algorithm = recipes.ppo(separate_critic=True, kl_coef=0.1, hooks=changes)
    step = jrl.make_step(tiny.load(folder, "bfloat16")[0], algorithm, tiny.starts_odd, optax.sgd(1.0), SAMPLING)
    models = step.abstract_state().models
    types = {name: {(x.ndim, x.dtype.name) for x in jax.tree.leaves(model)} for name, model in models.items()}
    assert types == {"reference": {(1, "float32"), (2, dtype)}, "critic": {(1, "float32"), (2, "float32")}}


def test_models_that_cannot_serve_are_refused(model, tmp_path):
    with pytest.raises(jrl.UserError, match="value_head=True"):
        start(model, recipes.ppo())
    with pytest.raises(jrl.UserError, match="'critic' needs a value head"):
        start(model, recipes.oreo(), others={"critic": model})
    (tiny.write_model(tmp_path, vocab_size=300) / "tokenizer.json").unlink()
    tiny.write_sentencepiece(tmp_path)
    with pytest.raises(jrl.UserError, match="another tokenizer"):
        start(model, recipes.distillation(), others={"teacher": tiny.load(tmp_path)})
