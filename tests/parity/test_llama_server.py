"""The endpoint client against llama.cpp's server on loopback, which serves the model that `Local` also runs."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest
import urllib3

from benchmarks.gguf_model import write_gguf
from jaxrl_llm import UserError, chat, judges

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "made-up-key-for-loopback"
CHATS = ["What is the capital of France?", "Count from one to twenty in words."]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if not (program := shutil.which("llama-server")):
        message = "llama-server is not on the PATH; it is in conda-forge's package llama.cpp"
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    model = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_gguf(model)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --api-key {KEY} --offline --ctx-size 1024 --parallel 2 --threads 1"
    exact = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"
    with (log := model.with_suffix(".log")).open("w") as output:
        server = subprocess.Popen(
            [program, "-m", model, *options.split(), *exact.split()], stdout=output, stderr=output
        )
    try:
        for _ in range(1200):
            assert server.poll() is None, log.read_text()
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                if urllib3.request("GET", f"http://127.0.0.1:{port}/health", retries=False).status == 200:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()
        model.unlink()


@pytest.fixture
def endpoint(url, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)
    return chat.Endpoint(url, "smol", "LLAMA_KEY")


@pytest.fixture(scope="module")
def local():
    return chat.Local(MODEL, batch_size=2)


def test_greedy_replies_are_the_local_models(endpoint, local):
    endpoint.check()
    replies = endpoint.replies(CHATS, 12)
    assert replies == local.replies(CHATS, 12)
    assert ("Paris" in replies[0].text, [reply.finished for reply in replies]) == (True, [True, False])


def test_soft_verdicts_are_the_local_models(endpoint, local):
    """The server lists only its 20 likeliest tokens, so it misses rare spellings."""
    cases = [("What is 2 + 2?", "4", "4"), ("What is 2 + 2?", "A fish.<|im_end|>", "4")]
    found, expected = (judges.Judge(model, soft=True).verdicts(cases) for model in (endpoint, local))
    print(found, expected)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_chat_that_is_too_long_fails_alone_and_a_missing_key_stops_all(endpoint, url):
    assert [reply is None for reply in endpoint.replies(["a b " * 1000, "Hello."], 1)] == [True, False]
    with pytest.raises(UserError, match="wants another key"):
        chat.Endpoint(url, "smol").check()
