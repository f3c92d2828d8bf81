"""The client against a server on loopback that is busy, broken, slow or indiscreet."""

import copy
import email.utils
import logging
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl_llm import UserError
from jaxrl_llm.chat import Endpoint, Reply
from tests.chats import completion, serving

KEY = "sk-made-up/0123456789"


def echo(request):
    return completion(request.text)


def in_turn(*answers):
    queue = list(answers)
    return lambda request: queue.pop(0) if queue else echo(request)


def client(server, **settings):
    return Endpoint(server.url, "judge", **{"backoff_s": 0.001} | settings)


def test_a_request_has_the_protocols_form_and_no_key_unless_one_is_named(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(in_turn(completion("a", "length"), completion(None, "length"))) as server:
        model = Endpoint(f"{server.url}/chat/completions/", "judge", extra={"seed": None, "top_p": 0.5})
        assert [model.replies([x], 9, 0.25) for x in "xyz"] == [
            [Reply("a", 7, False)],
            [Reply("", 7, False)],
            [Reply("z", 7)],
        ]
    first = server.requests[0]
    expected = dict(
        model="judge", messages=[{"role": "user", "content": "x"}], max_tokens=9, temperature=0.25, top_p=0.5
    )
    assert (first.path, first.body, first.headers["Authorization"]) == ("/v1/chat/completions", expected, None)


@pytest.mark.parametrize(
    "fault",
    [
        (429, {}, "busy"),
        (429, {"Retry-After": "soon"}, "busy"),
        (500, {}, "broken"),
        None,
        *("<html>", "", "[]", "null", '{"choices": []}', '{"choices": [{"message": {"content": 3}}]}', "[" * 100_000),
        b"\xff\xfe",
        (200, {"Content-Length": 999, "Connection": "close"}, "{"),
        " " * (9 * 2**20) + completion("too large"),
    ],
    ids=lambda fault: repr(fault)[:30],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_fails_only_its_chat(fault, caplog):
    with serving(in_turn(fault, fault)) as server:
        assert client(server, retries=2).replies(["a"]) == [Reply("a", 7)]
    with serving(lambda request: fault if request.text == "bad" else echo(request)) as server:
        assert client(server, retries=1).replies(["a", "bad", "b"]) == [Reply("a", 7), None, Reply("b", 7)]
    assert [request.text for request in server.requests].count("bad") == 2
    assert "1 of 3 requests failed" in caplog.text


def test_a_request_that_is_refused_for_itself_is_not_retried():
    with serving(lambda request: (400, {}, "too long")) as server:
        assert client(server).replies(list(map(str, range(40)))) == [None] * 40
    assert len(server.requests) == 40


@pytest.mark.parametrize("header", [lambda: "1", lambda: email.utils.formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_honoured(header):
    with serving(in_turn((429, {"Retry-After": header()}, ""))) as server:
        assert client(server).replies(["a"]) == [Reply("a", 7)]
    assert server.requests[1].time - server.requests[0].time >= 0.9


def test_a_wait_holds_for_other_requests_and_one_that_is_too_long_fails(caplog):
    with serving(in_turn((503, {"Retry-After": "0.5"}, ""), (429, {"Retry-After": "3600"}, ""))) as server:
        assert client(server, retries=0, concurrency=1).replies(["a", "b", "c"]) == [None, None, Reply("c", 7)]
    assert server.requests[1].time - server.requests[0].time >= 0.5


@pytest.mark.parametrize("slow", [lambda: time.sleep(2) or completion("late"), lambda: [*" " * 40, completion("late")]])
def test_a_silent_or_trickling_server_times_out(slow, caplog):
    with serving(lambda request: slow()) as server:
        assert client(server, timeout_s=0.3, retries=0).replies(["a"]) == [None]
    assert "took over 0.3 s" in caplog.text


def test_a_server_that_is_down_is_found_before_a_run_and_not_asked_for_a_whole_batch():
    with serving(lambda request: (500, {}, "down")) as server:
        model = client(server, retries=0, concurrency=2)
        assert model.replies(list(map(str, range(200)))) == [None] * 200
        assert 16 <= len(server.requests) <= 18
        with pytest.raises(UserError, match=r"answered 500.*that it is running"):
            model.check()


def test_concurrency_is_reached_and_bounded_across_threads():
    three, lock, counts = threading.Barrier(3), threading.Lock(), [0]

    def respond(request):
        with lock:
            counts.append(counts[-1] + 1)
        three.wait(20)
        time.sleep(0.02)
        with lock:
            counts.append(counts[-1] - 1)
        return echo(request)

    with serving(respond) as server, ThreadPoolExecutor(12) as threads:
        model = client(server, concurrency=3)
        assert [x[0].text for x in threads.map(lambda n: model.replies([str(n)]), range(12))] == [*map(str, range(12))]
    assert max(counts) == 3


def test_the_cache_keeps_the_latest_successes():
    with serving(in_turn((400, {}, ""))) as server:
        model = client(server, cache_size=2)
        for text in "aabacab":
            copy.deepcopy(model).replies([text, text])
        model.replies(["b"], seed=1)
    assert "".join(request.text for request in server.requests) == "aabcbb"


def test_a_choice_gets_all_its_spellings_and_one_that_is_not_listed_a_bound(caplog):
    tops = [{"Yes": 0.4, " yes": 0.2, "No": 0.3}, {"Yes": 0.9, "So": 0.06}, {"Yes": 0.5, "So": 0.01}, {"So": 1.0}, None]
    with serving(lambda request: completion("", top=tops[int(request.text)])) as server:
        found = client(server).logprobs(list("01234"), ["Yes", "No"])
    np.testing.assert_allclose(np.exp(found[:3]), [[0.6, 0.3], [0.9, 0.04], [0.5, 0.01]])
    assert found[3:] == [None, None]
    assert "gave no log-probabilities" in caplog.text


@pytest.mark.parametrize("status", [200, 400, 401, 404, 500, "rubbish", "text"])
def test_a_key_is_sent_and_never_shown_even_if_the_server_repeats_it(status, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_KEY", f"{KEY}\n")
    caplog.set_level(logging.DEBUG)
    answers = {"rubbish": "x" * 190 + KEY, "text": completion(KEY).replace("/", r"\/"), 200: completion("fine")}
    with serving(lambda request: answers.get(status) or (status, {}, f"you sent {KEY}")) as server:
        model = client(server, key_variable="JUDGE_KEY", retries=0)
        try:
            shown = repr(model.replies(["a"]))
        except UserError:
            shown = traceback.format_exc()
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert ("UserError" in shown) == (status in (401, 404))
    assert KEY[:9] not in shown + caplog.text + repr(model) + repr(vars(model))


def test_a_redirect_is_not_followed(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with (
        serving(echo) as other,
        serving(lambda request: (307, {"Location": f"{other.url}/chat/completions"}, "")) as server,
        pytest.raises(UserError, match="redirects"),
    ):
        client(server, key_variable="JUDGE_KEY").replies(["a"])
    assert other.requests == []


def test_a_key_in_the_wrong_place_is_refused_without_being_repeated(monkeypatch):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\n{KEY}")
    with serving(echo) as server:
        for url, variable, reason in (
            (server.url.replace("//", f"//me:{KEY}@"), "", "no password"),
            (f"{server.url}?key={KEY}", "", "no password"),
            ("", "", "must be like"),
            (server.url, KEY, "never the key itself"),
            (server.url, "TWO_LINES", "and only that"),
            (server.url, "NOT_SET_ANYWHERE", "Set it"),
        ):
            with pytest.raises(UserError, match=reason) as caught:
                Endpoint(url, "judge", variable).check()
            assert KEY not in str(caught.value)
    assert server.requests == []


def test_a_reasoning_model_is_asked_again_without_the_fields_that_it_refuses():
    def strict(request):
        for field, kind in dict(max_tokens="parameter", temperature="value").items():
            if field in request.body:
                return 400, {}, f'{{"error": {{"message": "Unsupported {kind}: \'{field}\' is not supported."}}}}'
        return echo(request) if request.body["max_completion_tokens"] > 1 else (400, {}, "The limit was reached.")

    with serving(strict) as server:
        model = client(server)
        model.check()
        assert [x.text for x in model.replies(list("abc"), 9, 0.0)] == list("abc")
        asked = len(server.requests)
        assert model.replies(["d"], 9, 0.0)[0].text == "d"
        assert len(server.requests) == asked + 1, "it must remember"
        assert client(server, extra={"temperature": 0.5}).replies(["e"], 9, 0.0) == [None]


def test_a_rate_limit_is_waited_out_for_over_a_minute(monkeypatch):
    waits = []
    with serving(in_turn(*[(429, {}, "Slow down.")] * 4)) as server:
        monkeypatch.setattr(
            "jaxrl_llm.chat.transport.time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic)
        )
        assert Endpoint(server.url, "judge").replies(["a"], 9, 0.0)[0].text == "a"
    assert sum(waits) > 60


def test_a_soft_verdict_that_starts_with_reasoning_is_warned_of(caplog):
    with serving(lambda request: completion("<think>", top={"<think>": 0.99})) as server:
        assert client(server).logprobs(["a"], ["Yes", "No"]) == [None]
    assert "starts with '<think>'" in caplog.text
