"""Models on devices, against plain causal attention."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jaxrl_llm import UserError, chat
from jaxrl_llm.chat import loaded
from jaxrl_llm.judges import Judge
from tests import tiny
from tests.cli.test_hosts import run_pair

CHATS = ["What is 1 + 2?", "7", "3 * 3 - 1", "7"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def local(folder):
    return chat.Local(folder)


@pytest.fixture(scope="module")
def plain(folder):
    """The log-probabilities of the token after a chat and some `written` ids."""
    policy, params = tiny.load(folder)
    logprobs = jax.jit(lambda tokens: jax.nn.log_softmax(policy(params, tokens))[0])

    def following(text, written=()):
        ids = [*policy.tokenizer.encode([{"role": "user", "content": text}]), *written]
        return np.asarray(logprobs(np.pad(ids, (0, 32 - len(ids)))[None]))[len(ids) - 1]

    return following


def test_replies_are_greedy_and_the_same_alone_and_from_threads(local, plain):
    replies = local.replies(CHATS, 4)
    for text, reply in zip(CHATS, replies, strict=True):
        ids = []
        while len(ids) < 4 and not {tiny.EOS, tiny.END} & {*ids}:
            ids.append(int(plain(text, ids).argmax()))
        assert reply == ("".join(tiny.VOCABULARY[i] for i in ids if i > tiny.END), len(ids), ids[-1] in (2, 3))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda text: local.replies([text], 4)[0], CHATS)) == replies


def test_draws_depend_on_the_seed_alone(local):
    first, again, other = (local.replies(CHATS, 4, 1.0, seed) for seed in (0, 0, 1))
    assert first == again != other


def test_choices_of_one_token_or_several_have_the_models_probabilities(local, plain):
    one, two, w = map(tiny.VOCABULARY.index, "12W")
    expected = [[plain(x)[one], plain(x)[two] + plain(x, [two])[one], plain(x)[w]] for x in CHATS]
    with jax.set_mesh(jax.make_mesh((4,), ("mine",))):  # Another mesh in force must not matter.
        np.testing.assert_allclose(local.logprobs(CHATS, ["1", "21", "w"]), expected, atol=1e-4)
    with pytest.raises(UserError, match="start of another"):
        local.logprobs(CHATS, ["1", "10"])


def test_law_4_sizes_share_a_program_and_equal_models_their_weights(local, folder):
    local.logprobs(CHATS, ["1", "2"])
    before = loaded._next_token._cache_size()
    for count in (2, 9, 20):
        chat.Local(folder).logprobs(["5" * 30 * n for n in range(count)], ["3", "4", "5"])
    assert loaded._next_token._cache_size() == before


def test_text_is_no_control_token_and_a_chat_that_is_too_long_fails(local, plain, caplog):
    found = local.logprobs(["1<end>2", "7" * 2048], ["1"])
    assert found == [pytest.approx([plain("1< end>2")[tiny.VOCABULARY.index("1")]], abs=1e-4), None]
    assert "leave no room" in caplog.text


def test_a_model_is_named_once_and_loaded_late(tmp_path):
    with chat.default_model(tmp_path / "missing"):
        model = chat.resolve(None)
    for attempt, reason in (
        (model.check, "no model folder"),
        (lambda: chat.resolve(None), "No model is named"),
        (lambda: chat.POLICY.replies(["a"]), "only a run's reward"),
        (lambda: model.replies("a"), "list of chats"),
    ):
        with pytest.raises(UserError, match=reason):
            attempt()


@pytest.mark.slow
def test_two_hosts_judge_as_one_even_if_one_has_nothing_to_score(folder, local):
    script = f"""
import json, sys, jax
from jaxrl_llm import chat, data, judges, models, rewards
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.hosted import Progress
hosts.connect(sys.argv[1], 2, int(sys.argv[2]))
progress, found = Progress(policy=models.load({str(folder)!r})), []
for model, count in ((chat.POLICY, 3), (chat.POLICY, 1), ({str(folder)!r}, 1)):
    texts = {{n: "0+a"[n] * (300 - 140 * n) for n in range(jax.process_index(), count, 2)}}
    own = [rewards.Completion(data.Example("7"), text, group=n) for n, text in texts.items()]
    found.append(judges.judge(model=model, soft=True).on_host["judge"].values("x", own, progress)["x"].tolist())
print(json.dumps(found))
"""
    result = run_pair(lambda address, host: ["-c", script, address, str(host)])
    assert result.statuses == (0, 0), result.outputs
    a, b, c = (
        pytest.approx(x, abs=1e-4)
        for x in Judge(local, soft=True).verdicts([("7", x * (300 - 140 * n)) for n, x in enumerate("0+a")])
    )
    found = [json.loads(next(x for x in output.splitlines() if x.startswith("[["))) for output in result.outputs]
    assert found == [[[a, c], [a], [a]], [[b], [], []]]
    assert a != found[1][0][0] != c
